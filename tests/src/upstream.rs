//! A server that follows a script.

use std::net::{Shutdown, SocketAddr, TcpListener};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use socket2::SockRef;

use crate::client::{End, Peer};
use crate::http::Message;

pub struct Upstream {
    pub address: SocketAddr,
    listener: TcpListener,
    acceptor: Option<JoinHandle<()>>,
    seen: Arc<Mutex<Seen>>,
}

#[derive(Clone, Default)]
pub struct Seen {
    pub peers: Vec<SocketAddr>,
    pub requests: Vec<Message>,
    pub ends: Vec<End>,
}

impl Upstream {
    /// Listens on a free loopback port. `script` answers each request.
    pub fn start(script: impl Fn(&Message, &mut Peer) + Send + Sync + 'static) -> Self {
        Self::start_at(([127, 0, 0, 1], 0).into(), script)
    }

    /// Gives each request the same reply.
    pub fn replying(wire: Vec<u8>) -> Self {
        Self::start(move |_, peer| drop(peer.try_send(&wire)))
    }

    pub fn start_at(
        address: SocketAddr,
        script: impl Fn(&Message, &mut Peer) + Send + Sync + 'static,
    ) -> Self {
        let listener = TcpListener::bind(address).unwrap();
        let seen = Arc::new(Mutex::new(Seen::default()));
        let script = Arc::new(script);
        let accepting = listener.try_clone().unwrap();
        let record = seen.clone();
        let acceptor = thread::spawn(move || {
            while let Ok((stream, address)) = accepting.accept() {
                record.lock().unwrap().peers.push(address);
                let record = record.clone();
                let script = script.clone();
                thread::spawn(move || {
                    let mut peer = Peer::new(stream);
                    while let Some(request) = peer.message() {
                        record.lock().unwrap().requests.push(request.clone());
                        script(&request, &mut peer);
                        if !request.is_complete {
                            break;
                        }
                    }
                    record.lock().unwrap().ends.extend(peer.end);
                });
            }
        });
        Self { address: listener.local_addr().unwrap(), listener, acceptor: Some(acceptor), seen }
    }

    pub fn seen(&self) -> Seen {
        self.seen.lock().unwrap().clone()
    }
}

impl Drop for Upstream {
    fn drop(&mut self) {
        SockRef::from(&self.listener).shutdown(Shutdown::Both).unwrap();
        self.acceptor.take().unwrap().join().unwrap();
    }
}
