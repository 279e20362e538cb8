//! Clients that keep asking a server whose every stream has a canary, and tally what they get.

use std::net::{Shutdown, SocketAddr, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;

use crate::client::Peer;
use crate::upstream::Upstream;
use crate::{CANARY, PATIENCE, chat, http};

#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub masked: usize,
    pub leaked: usize,
    pub refused: usize,
    pub broken: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Masked,
    Leaked,
    Refused,
    Broken,
}

/// Sets its flag when it is dropped.
pub struct Stop<'a>(pub &'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// A stream takes about a second. That of `/quick` is unpaced; so is that of `/flood`, with 20 MB.
/// That of `/long` is ten times as slow, and its socket does not block, as the shortcut needs.
pub fn serve(address: SocketAddr) -> Upstream {
    let tokens = ["a "; 8].into_iter().chain([&CANARY[..7], &CANARY[7..]]).chain([" z"; 8]);
    let events = chat::stream(tokens).into_iter().chain([String::new()]).map(http::chunk);
    let wire = Vec::from_iter([http::SSE_HEAD.into()].into_iter().chain(events));
    Upstream::start_at(address, move |request, peer| {
        if request.path() == "/flood" {
            let event = http::chunk(chat::token(&format!("{CANARY}{:2000}", "")));
            let _was_reset = peer.try_send([http::SSE_HEAD.into(), event.repeat(10_000)].concat());
            return;
        }
        if request.path() == "/quick" {
            let _was_reset = peer.try_send(wire.concat());
            return;
        }
        let is_long = request.path() == "/long";
        peer.stream.set_nonblocking(is_long).unwrap();
        let size = if is_long { 20 } else { usize::MAX };
        wire.iter().flat_map(|bytes| bytes.chunks(size)).all(|bytes| {
            thread::sleep(Duration::from_millis(40));
            peer.try_send(bytes).is_ok()
        });
        if is_long {
            let _was_reset = peer.stream.shutdown(Shutdown::Both);
        }
    })
}

/// Tallies what eight clients get while `work` runs, and for a moment before and after. Half of
/// them keep their connections.
pub fn during(address: SocketAddr, work: impl FnOnce()) -> Tally {
    let tally = &Mutex::new(Tally::default());
    let is_over = &AtomicBool::new(false);
    thread::scope(|scope| {
        let _even_at_a_panic = Stop(is_over);
        for client in 0..8 {
            scope.spawn(move || {
                let mut kept = None;
                while !is_over.load(Ordering::Relaxed) {
                    kept = ask(address, kept.take(), tally).filter(|_| client % 2 == 0);
                }
            });
            thread::sleep(Duration::from_millis(110));
        }
        work();
        thread::sleep(Duration::from_secs(1));
    });
    *tally.lock()
}

/// Tells whether either token of the canary is there.
pub fn leaks(received: &[u8]) -> bool {
    let text = String::from_utf8_lossy(received);
    text.contains(&CANARY[..7]) || text.contains(&CANARY[7..])
}

/// Gives the connection back if it can be used again.
fn ask(address: SocketAddr, kept: Option<Peer>, tally: &Mutex<Tally>) -> Option<Peer> {
    let Some(mut peer) =
        kept.or_else(|| TcpStream::connect_timeout(&address, PATIENCE).ok().map(Peer::new))
    else {
        tally.lock().refused += 1;
        thread::sleep(Duration::from_millis(20));
        return None;
    };
    // A restart in an emulator takes long.
    let is_heard = peer.try_send(http::chat_request()).is_ok() && peer.read(6 * PATIENCE);
    let reply = is_heard.then(|| peer.message()).flatten().unwrap_or_default();
    tally.lock().add(judge(&reply));
    (reply.is_complete && reply.header("connection") != Some("close")).then_some(peer)
}

/// Asks once on a new connection, and does not wait for a SYN to be sent again.
pub fn ask_quickly(address: SocketAddr) -> Outcome {
    let Ok(stream) = TcpStream::connect_timeout(&address, Duration::from_millis(200)) else {
        return Outcome::Refused;
    };
    let mut peer = Peer::new(stream);
    let is_heard = peer.try_send(http::post("/quick", "{}")).is_ok() && peer.read(PATIENCE / 4);
    judge(&is_heard.then(|| peer.message()).flatten().unwrap_or_default())
}

pub fn judge(reply: &http::Message) -> Outcome {
    let text = reply.text();
    if leaks(text.as_bytes()) {
        Outcome::Leaked
    } else if reply.is_complete
        && text.contains(chat::DONE)
        && reply.content().ends_with("] z z z z z z z z")
    {
        Outcome::Masked
    } else {
        Outcome::Broken
    }
}

impl Tally {
    pub fn add(&mut self, outcome: Outcome) {
        *match outcome {
            Outcome::Masked => &mut self.masked,
            Outcome::Leaked => &mut self.leaked,
            Outcome::Refused => &mut self.refused,
            Outcome::Broken => &mut self.broken,
        } += 1;
    }

    #[track_caller]
    pub fn assert_undisturbed(self) {
        assert!(self.masked >= 8 && self.leaked + self.refused + self.broken == 0, "{self:?}");
    }
}
