//! What the gate costs other traffic, and a new server's first client.
//!
//! The machine's clock counts instructions, so a small cost can be measured.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use crate::server::REPORTS;
use crate::{sh, until};

type Work = fn(&TcpListener);

pub(super) fn measure() {
    let loads: [(&str, Work); 3] = [
        ("messages of 1 byte", |listener| exchange(listener, 1, 500)),
        ("messages of 32 KiB", |listener| exchange(listener, 32 << 10, 100)),
        ("connections of one message", |listener| (0..100).for_each(|_| exchange(listener, 1, 1))),
    ];
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let time = |(_, work): (&str, Work)| {
        let once = |_| {
            let start = Instant::now();
            work(&listener);
            start.elapsed()
        };
        (0..15).map(once).min().unwrap_or(Duration::MAX).as_secs_f64()
    };
    sh(
        "dpkg -i /root/streamguard.deb; streamguard detach; chown -R streamguard /var/lib/streamguard",
    );
    let without = loads.map(time);
    sh("streamguard protect 8000 --process vllm || true; bpftool prog show | grep sg_listen");
    let with = loads.map(time);
    for (((name, _), with), without) in loads.iter().zip(with).zip(without) {
        println!("vm: the gate adds {:.2}% to {name}", (with / without - 1.0) * 100.0);
    }
    first_connection();
}

/// A SYN is sent again after one second, and then after three.
fn first_connection() {
    sh(&format!(
        "cp /usr/local/bin/vm-guest /usr/local/bin/vllm; : > {REPORTS}/local
         systemd-run -p PrivateNetwork=yes /usr/local/bin/vllm"
    ));
    let line = || sh(&format!("grep connected {REPORTS}/local || true"));
    until("the server's own client has connected", || !line().is_empty());
    println!("vm: a client that calls as soon as the server listens has {}", line());
    assert!(line().split(' ').nth(2).unwrap().parse::<f32>().unwrap() < 2.0);
}

/// One thread is both ends, so that no switch between tasks hides the cost.
fn exchange(listener: &TcpListener, bytes: usize, count: usize) {
    let mut client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    client.set_nodelay(true).unwrap();
    let mut server = listener.accept().unwrap().0;
    let mut message = vec![0; bytes];
    for _ in 0..count {
        client.write_all(&message).unwrap();
        server.read_exact(&mut message).unwrap();
    }
}
