//! Servers under Docker, with its default AppArmor and seccomp profiles.

use std::fs;

use guard_tests::MASK_CANARY;
use guard_tests::load::{self, Outcome};

use crate::server::REPORTS;
use crate::watch::{Watch, guarded, step};
use crate::{cost, sh, until};

pub(super) const BOOTS: [fn(); 4] = [with_package, with_image, after_reboot, cost::measure];

/// These are the container's addresses, and its published port by Docker's proxy and by NAT.
const ROUTES: &[&str] =
    &["172.30.0.2:8000", "[fd00:30::2]:8000", "127.0.0.1:18000", "172.30.0.1:18000"];
const HOST_ROUTES: &[&str] = &["127.0.0.1:8000", "[::1]:8000"];
const RESTART: &str = "docker restart -t 0 llm";
const IMAGE: &str = concat!("vllm:", env!("CARGO_PKG_VERSION"));

fn with_package() {
    sh("dpkg -i /root/streamguard.deb; docker load -i /root/vllm.tar");
    sh("docker network create --ipv6 --subnet 172.30.0.0/24 --subnet fd00:30::/64 llm");
    println!("vm: Docker {}", sh("docker info -f '{{.ServerVersion}} {{.SecurityOptions}}'"));
    set_policy("");
    sh("streamguard protect 8000 --process vllm");

    guarded("start", ROUTES, |_| {
        sh(&format!(
            "docker run -d --name llm --restart always --network llm --ip 172.30.0.2 \
             --ip6 fd00:30::2 -p 18000:8000 -v {REPORTS}:{REPORTS} {IMAGE}"
        ));
    });
    assert_eq!(sh("docker inspect -f '{{.AppArmorProfile}}' llm"), "docker-default");
    assert!(sh("streamguard doctor").contains("ok    gate"));
    for _ in 0..3 {
        guarded("restart", ROUTES, |_| drop(sh(RESTART)));
    }
    on_host_network();
    assert_local_clients_are_guarded();

    guarded("a stopped daemon", ROUTES, |watch| {
        sh(&format!("systemctl stop streamguard; {RESTART}"));
        watch.assert_shut();
        start_bystander("other-port", 9, 9000);
        until("another port is not touched", || is_open("172.30.0.9:9000"));
        start_bystander("other-server", 8, 8000);
        assert!(!is_open("172.30.0.8:8000"), "nobody has looked at it yet");
        sh("systemctl start streamguard");
        until("a server of another name is released", || is_open("172.30.0.8:8000"));
    });
    assert!(sh("streamguard audit --json | grep gap").contains("and the ports were shut\""));
    guarded("a frozen and then killed daemon", ROUTES, |watch| {
        sh(&format!("systemctl kill -s STOP streamguard; {RESTART}"));
        watch.assert_shut();
        assert!(is_open("172.30.0.8:8000"), "what was released stays so");
        sh("systemctl kill -s KILL streamguard");
    });
    sh("docker rm -f other-port other-server");
    let upgraded = load::during(ROUTES[0].parse().unwrap(), || drop(sh("streamguard upgrade")));
    println!("vm: upgrade: {upgraded:?}");
    upgraded.assert_undisturbed();
    assert_local_clients_are_guarded();

    set_policy("mode = 'monitor'");
    sh("streamguard reload");
    until("monitor mode gates nothing", || !has_gate());
    set_policy("gate = false");
    sh("streamguard reload");
    step("with the gate off, three restarts", ROUTES, |watch| {
        for _ in 0..3 {
            sh(RESTART);
            watch.until_masked();
        }
        watch.until_leaked();
    });
    step("with the gate off, a stopped daemon", ROUTES, |watch| {
        sh(&format!("systemctl stop streamguard; {RESTART}"));
        watch.until_leaked();
    });
    until("the container's own client sees a leak too", || local_report().contains("Leaked"));
    set_policy("");
    sh(&format!(
        "systemctl start streamguard; docker kill -s KILL llm; rm {REPORTS}/local; docker start llm"
    ));
    assert!(has_gate());
}

fn with_image() {
    guarded("reboot", ROUTES, |_| ());
    assert_local_clients_are_guarded();
    sh("dpkg --purge streamguard; rm -r /var/lib/streamguard; mkdir -p /etc/streamguard");
    until("a purge removes the gate", || !has_gate());

    set_policy("");
    let manual = fs::read_to_string("/root/containers.md").unwrap();
    let line = manual[manual.find("\ndocker run ").unwrap()..].split("```").next().unwrap();
    sh(&format!("docker load -i /root/streamguard.tar {line}"));
    until_guard_serves();
    assert_eq!(sh("docker inspect -f '{{.AppArmorProfile}}' streamguard"), "docker-default");
    sh(&format!("{RESTART}; : > {REPORTS}/local"));
    guarded("docker run: restart", ROUTES, |_| drop(sh(RESTART)));
    on_host_network();
    println!("{}", sh("docker exec streamguard streamguard status || true"));
    guarded("Compose, after the container is removed", ROUTES, |watch: &Watch| {
        sh(&format!("docker rm -f streamguard; {RESTART}"));
        watch.assert_shut();
        sh("docker-compose -f /root/compose.yaml up -d");
    });
}

fn after_reboot() {
    guarded("Compose: reboot", ROUTES, |_| ());
    assert_local_clients_are_guarded();
    assert!(sh("journalctl -b -u streamguard-shut").contains("stay shut"));
    step("detach", ROUTES, |watch| {
        sh("docker-compose -f /root/compose.yaml stop");
        watch.assert_shut();
        sh("docker-compose -f /root/compose.yaml run --rm streamguard detach");
        watch.until_leaked();
    });
    until("detach removes the gate", || !has_gate());
    sh(
        "systemctl mask docker docker.socket containerd; rm -r /etc/streamguard; rmdir /sys/fs/bpf/streamguard",
    );
}

fn on_host_network() {
    guarded("--network host", HOST_ROUTES, |_| {
        sh(&format!("docker run -d --name on-host --network host {IMAGE}"));
    });
    sh("docker rm -f on-host");
}

fn set_policy(first_line: &str) {
    let table = "[[protect]]\nport = 8000\nprocess = 'vllm'";
    let policy = format!("{first_line}\nwhen_down = 'refuse'\n{MASK_CANARY}{table}\n");
    fs::write("/etc/streamguard/policy.toml", policy).unwrap();
}

/// It is the same program, under a name that the policy does not have.
fn start_bystander(name: &str, address: u8, port: u16) {
    sh(&format!(
        "docker run -d --name {name} --network llm --ip 172.30.0.{address} \
         -v /usr/local/bin/vm-guest:/other:ro --entrypoint /other {IMAGE} {port}; sleep 2"
    ));
}

fn is_open(route: &str) -> bool {
    load::ask_quickly(route.parse().unwrap()) == Outcome::Leaked
}

fn until_guard_serves() {
    until("the guard serves", || load::ask_quickly(ROUTES[0].parse().unwrap()) == Outcome::Masked);
}

fn has_gate() -> bool {
    sh("bpftool prog show").contains("sg_gate")
}

fn local_report() -> String {
    fs::read_to_string(format!("{REPORTS}/local")).unwrap()
}

fn assert_local_clients_are_guarded() {
    until("the container's own client is served", || local_report().contains("Masked"));
    let report = local_report();
    let first = Vec::from_iter(report.lines().filter(|line| line.starts_with("connected")));
    let [masked, leaked] = ["Masked", "Leaked"].map(|word| report.matches(word).count());
    println!("vm: the container's own clients: {masked} masked, {leaked} leaked; {first:?}");
    assert_eq!(leaked, 0);
}
