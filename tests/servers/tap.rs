//! Stands where a client's network card would, and keeps every byte that passes.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

use anyhow::Result;
use parking_lot::Mutex;

type Bytes = Arc<Mutex<Vec<u8>>>;

pub(crate) struct Tap {
    pub(crate) address: SocketAddr,
    /// Each pair holds what was sent and what was received on one connection.
    connections: Arc<Mutex<Vec<(Bytes, Bytes)>>>,
}

impl Tap {
    /// Starts the tap, whose threads end with the program.
    pub(crate) fn start(target: SocketAddr) -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let tap = Self { address: listener.local_addr()?, connections: Arc::default() };
        let connections = tap.connections.clone();
        thread::spawn(move || -> std::io::Result<()> {
            loop {
                let client = listener.accept()?.0;
                let server = TcpStream::connect(target)?;
                let sent = copy(client.try_clone()?, server.try_clone()?);
                connections.lock().push((sent, copy(server, client)));
            }
        });
        Ok(tap)
    }

    /// Takes the connections that have carried a request so far, each as its two directions.
    pub(crate) fn take(&self) -> Vec<(Vec<u8>, Vec<u8>)> {
        let connections = std::mem::take(&mut *self.connections.lock());
        let both =
            |(sent, received): (Bytes, Bytes)| (sent.lock().clone(), received.lock().clone());
        connections.into_iter().map(both).filter(|(sent, _)| !sent.is_empty()).collect()
    }
}

fn copy(mut from: TcpStream, mut to: TcpStream) -> Bytes {
    let bytes = Bytes::default();
    let kept = bytes.clone();
    thread::spawn(move || {
        let mut buffer = [0; 16 * 1024];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            kept.lock().extend_from_slice(&buffer[..length]);
            if to.write_all(&buffer[..length]).is_err() {
                break;
            }
        }
        // The other side may have gone already.
        let _ = to.shutdown(Shutdown::Write);
    });
    bytes
}
