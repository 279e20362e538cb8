//! Tight loops of clients, which count the replies that come unguarded.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use guard_tests::load::{self, Outcome, Tally};
use parking_lot::Mutex;

use crate::until;

/// Each route to the server has a loop, which opens a new connection for each request.
pub(super) struct Watch {
    tally: Mutex<Tally>,
    /// These count the masked replies by route.
    masked: Vec<AtomicUsize>,
    is_over: AtomicBool,
}

/// Runs `work` under the loops, and prints what they got.
pub(super) fn step(name: &str, routes: &[&str], work: impl FnOnce(&Watch)) -> Tally {
    let start = Instant::now();
    let masked = routes.iter().map(|_| AtomicUsize::new(0)).collect();
    let watch = &Watch { tally: Mutex::default(), masked, is_over: AtomicBool::new(false) };
    thread::scope(|scope| {
        let _even_at_a_panic = load::Stop(&watch.is_over);
        for (route, masked) in routes.iter().zip(&watch.masked) {
            scope.spawn(move || watch.keep_asking(route.parse().unwrap(), masked));
        }
        work(watch);
    });
    let tally = *watch.tally.lock();
    println!("vm: {name}, {} s: {tally:?}", start.elapsed().as_secs());
    tally
}

/// Is [`step`], for one in which nothing may leak and after which every route must serve.
pub(super) fn guarded(name: &str, routes: &[&str], work: impl FnOnce(&Watch)) {
    let tally = step(name, routes, |watch| {
        work(watch);
        watch.until_masked();
    });
    assert_eq!(tally.leaked, 0, "{name}");
}

impl Watch {
    pub(super) fn until_masked(&self) {
        self.forget_masked();
        until("every route serves", || {
            self.masked.iter().all(|count| count.load(Ordering::Relaxed) >= 3)
        });
    }

    pub(super) fn until_leaked(&self) {
        until("a reply leaks", || self.tally.lock().leaked > 0);
    }

    /// Asserts that for a while no route serves anything.
    pub(super) fn assert_shut(&self) {
        let before = *self.tally.lock();
        thread::sleep(Duration::from_secs(3));
        // A client that a frozen daemon has accepted takes longer than that to give up.
        until("the routes refuse", || self.tally.lock().refused > before.refused + 10);
        assert_eq!(self.tally.lock().masked, before.masked);
    }

    fn forget_masked(&self) {
        for count in &self.masked {
            count.store(0, Ordering::Relaxed);
        }
    }

    fn keep_asking(&self, route: SocketAddr, masked: &AtomicUsize) {
        while !self.is_over.load(Ordering::Relaxed) {
            let outcome = load::ask_quickly(route);
            self.tally.lock().add(outcome);
            masked.fetch_add(usize::from(outcome == Outcome::Masked), Ordering::Relaxed);
            // The one emulated core must also start containers, and a reply takes much of it.
            let pause = if outcome == Outcome::Refused { 10 } else { 100 };
            thread::sleep(Duration::from_millis(pause));
        }
    }
}
