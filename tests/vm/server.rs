//! A server that listens at once, and whose every reply has the canary.

use std::fs::File;
use std::io::Write;
use std::net::{Ipv6Addr, SocketAddr, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use guard_tests::load::{self, Outcome};

/// If this folder is there, the server is its own client too, and notes there what it gets.
pub(super) const REPORTS: &str = "/reports";

pub(super) fn run() -> ! {
    let mut arguments = std::env::args();
    let is_pause = arguments.next().is_some_and(|name| name.ends_with("pause"));
    let port = arguments.next_back().and_then(|port| port.parse().ok()).unwrap_or(8000);
    let _server = (!is_pause).then(|| load::serve((Ipv6Addr::UNSPECIFIED, port).into()));
    if let Ok(file) = File::options().append(true).create(true).open(format!("{REPORTS}/local")) {
        ask_itself(file, port);
    }
    loop {
        thread::park();
    }
}

fn ask_itself(mut report: File, port: u16) {
    let addresses = [SocketAddr::from(([127, 0, 0, 1], port)), (Ipv6Addr::LOCALHOST, port).into()];
    let mut first = report.try_clone().unwrap();
    thread::spawn(move || {
        let start = Instant::now();
        let _connection = TcpStream::connect(addresses[0]);
        let line = format!("connected in {:.1} s\n", start.elapsed().as_secs_f64());
        first.write_all(line.as_bytes()).unwrap();
    });
    let mut masked = 0;
    for address in addresses.into_iter().cycle() {
        let outcome = load::ask_quickly(address);
        report.write_all(format!("{outcome:?}\n").as_bytes()).unwrap();
        masked += usize::from(outcome == Outcome::Masked);
        if masked == 10 {
            return;
        }
        thread::sleep(Duration::from_millis(10));
    }
}
