//! The package's life under systemd.

use std::fs::{self, File};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::thread;
use std::time::Duration;

use guard_tests::client::Peer;
use guard_tests::load::{self, Outcome, Tally};
use guard_tests::{MASK_CANARY, http};
use nix::sched::{CloneFlags, setns};

use crate::sh;

pub(super) const BOOTS: [fn(); 3] = [first_boot, second_boot, third_boot];

const POLICY: &str = "/etc/streamguard/policy.toml";
const SERVER: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 8000);

fn first_boot() {
    let installed = step("install", || drop(sh("dpkg -i /root/streamguard.deb")));
    assert!(installed.leaked > 0 && installed.masked == 0, "installing must divert nothing");
    exposure("as installed");
    fs::write(POLICY, fs::read_to_string(POLICY).unwrap() + MASK_CANARY).unwrap();
    assert!(sh("streamguard doctor || true").contains("fix: streamguard protect 8000"));
    step("protect", || assert!(sh("streamguard protect 8000").contains("protected")));
    sh("streamguard doctor");

    step("reload", || {
        drop(sh(&format!("echo '# again' >> {POLICY}; systemctl reload streamguard")))
    })
    .assert_undisturbed();
    let killed = step("kill -9", || await_another(|pid| drop(sh(&format!("kill -9 {pid}")))));
    assert!(killed.leaked + killed.refused == 0 && killed.masked > 0);
    let restarted = step("restart", || drop(sh("systemctl restart streamguard")));
    assert!(restarted.leaked + restarted.refused == 0 && restarted.masked > 0);
    step("upgrade", || await_another(|_| drop(sh("dpkg -i /root/streamguard.deb"))))
        .assert_undisturbed();
    assert_eq!(sh("tc filter show dev lo egress").matches("name sg_reply_tc").count(), 1);
    await_another(|pid| drop(sh(&format!("kill -STOP {pid}; sleep 25"))));
    step("after a freeze and the watchdog", || ()).assert_undisturbed();

    assert!(sh("streamguard status").contains("by TCP: the daemon lacks CAP_SYS_PTRACE"));
    sh("install -Dt /etc/systemd/system/streamguard.service.d /usr/share/streamguard/shortcut.conf
        systemctl daemon-reload; systemctl restart streamguard");
    step("with the shortcut", || {
        let reply = Peer::ask(SERVER, &http::post("/long", "{}"));
        assert_eq!(load::judge(&reply), Outcome::Masked);
    })
    .assert_undisturbed();
    assert!(!sh("streamguard status --json").contains("\"ShortcutWrites\":0"));
    exposure("with the shortcut");
    sh("rm /etc/systemd/system/streamguard.service.d/shortcut.conf");

    sh(
        "systemd-run --unit container -p PrivateNetwork=yes -p DynamicUser=yes /usr/local/bin/vllm serve; sleep 3",
    );
    assert_eq!(sh("streamguard protect 8000 --process vllm").matches(" protected").count(), 3);
    exposure("with containers");
    let namespace =
        File::open(format!("/proc/{}/ns/net", sh("systemctl show --value -p MainPID container")))
            .unwrap();
    let inside = thread::spawn(move || {
        setns(namespace, CloneFlags::CLONE_NEWNET).unwrap();
        step("a container", || ()).assert_undisturbed();
    });
    inside.join().unwrap();

    let stopped = step("stop", || drop(sh("systemctl stop streamguard")));
    assert!(stopped.leaked == 0 && stopped.refused > 0);
}

fn second_boot() {
    let booted = step("reboot", || ());
    assert!(booted.leaked == 0 && booted.masked > 0);
    sh(&format!("cp {POLICY} /root; echo nonsense >> {POLICY}"));
}

fn third_boot() {
    let shut = step("reboot with a bad policy", || drop(sh("systemctl is-active serve")));
    assert!(shut.leaked + shut.masked == 0 && shut.refused > 0);
    let mended = step("mend it", || {
        await_another(|_| drop(sh(&format!("cat /root/policy.toml > {POLICY}"))))
    });
    assert!(mended.leaked == 0 && mended.masked > 0);
    println!("vm: {}", sh("streamguard audit verify").split(',').next().unwrap());
    assert!(sh("bpftool prog show").contains("sg_steer"));
    sh("dpkg --purge streamguard; sleep 3");
    let left = sh("bpftool prog show; tc filter show dev lo ingress; tc filter show dev lo egress");
    let purged = step("purge", || ());
    assert!(
        !left.contains("sg_") && purged.leaked > 0 && purged.masked + purged.refused == 0,
        "{left}"
    );
    println!("vm: nothing is attached");
}

fn step(name: &str, work: impl FnOnce()) -> Tally {
    let tally = load::during(SERVER, work);
    println!("vm: {name}: {tally:?}");
    tally
}

/// Returns once another process is the service's, and is ready.
fn await_another(work: impl FnOnce(&str)) {
    let pid = || {
        sh(
            "systemctl is-active --quiet streamguard && systemctl show --value -p MainPID streamguard || true",
        )
    };
    let before = pid();
    work(&before);
    let is_back = |_| {
        thread::sleep(Duration::from_secs(1));
        !["", &before].contains(&pid().as_str())
    };
    assert!((0..40).any(is_back), "the daemon has not come back");
}

fn exposure(when: &str) {
    let line =
        sh("systemd-analyze security --offline=true --threshold=35 streamguard.service | tail -1");
    let score: f32 = line.split(": ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap();
    println!("vm: exposure {when}: {score}");
    assert!(score <= 3.5);
}
