//! What a daemon in a container needs: pods, a handover between containers, and the chart.
//!
//! The gate acts on a whole host, so only `cargo xtask vm` attaches it.

use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, thread};

use guard_tests::client::Peer;
use guard_tests::guard::Guard;
use guard_tests::netns::{Namespace, Network};
use guard_tests::service::Service;
use guard_tests::upstream::Upstream;
use guard_tests::{CANARY, MASK_CANARY, cannot_run, chat, eventually, http, load, tool};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::control::metrics;

const MASKED: &str = "[REDACTED]";
const SELECTOR: &str =
    "[[protect]]\nport = 8000\npods = { namespace = 'llm', labels = { app = 'vllm' } }\n";

/// Serves lists and watches of pods, as Kubernetes does.
struct ApiServer {
    cluster: Arc<Mutex<Cluster>>,
    server: Upstream,
}

#[derive(Default)]
struct Cluster {
    /// An event's place in this list is its resource version.
    events: Vec<(&'static str, Value)>,
    is_away: bool,
}

impl ApiServer {
    fn start() -> Self {
        let cluster = Arc::new(Mutex::new(Cluster::default()));
        let shared = cluster.clone();
        let server = Upstream::start(move |request, peer| {
            let version = request.path().split_once("resourceVersion=").map(|(_, rest)| rest);
            let version = version.and_then(|rest| rest.split('&').next()?.parse().ok());
            match version {
                _ if shared.lock().is_away => {}
                Some(version) if request.path().contains("watch=true") => {
                    watch(&shared, version, peer);
                }
                _ => list(&shared.lock(), peer),
            }
            drop(peer.stream.shutdown(std::net::Shutdown::Both));
        });
        Self { cluster, server }
    }

    fn tell(&self, kind: &'static str, pod: &Pod, namespace: &str, app: &str) {
        let events = &mut self.cluster.lock().events;
        let metadata = json!({
            "uid": pod.uid, "name": pod.name, "namespace": namespace, "labels": {"app": app},
            "resourceVersion": (events.len() + 1).to_string(),
        });
        events.push((kind, json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata})));
    }

    fn write_kubeconfig(&self, path: &Path) {
        let config = json!({
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": {"server": format!("http://{}", self.server.address)}}],
            "contexts": [{"name": "test", "context": {"cluster": "test"}}],
        });
        fs::write(path, config.to_string()).unwrap();
    }
}

fn list(cluster: &Cluster, peer: &mut Peer) {
    let mut items = Vec::<&Value>::new();
    for (kind, pod) in &cluster.events {
        items.retain(|item| item["metadata"]["uid"] != pod["metadata"]["uid"]);
        items.extend((*kind != "DELETED").then_some(pod));
    }
    let version = cluster.events.len().to_string();
    let list = json!({"metadata": {"resourceVersion": version}, "items": items});
    drop(peer.try_send(format!("{JSON_HEAD}{list}")));
}

fn watch(cluster: &Mutex<Cluster>, mut version: usize, peer: &mut Peer) {
    let mut is_open = peer.try_send(JSON_HEAD).is_ok();
    while is_open && !cluster.lock().is_away {
        for (kind, pod) in &cluster.lock().events[version..] {
            is_open &= writeln!(peer.stream, "{}", json!({"type": kind, "object": pod})).is_ok();
            version += 1;
        }
        thread::sleep(Duration::from_millis(20));
    }
}

const JSON_HEAD: &str =
    "HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nConnection: close\r\n\r\n";

/// A namespace with a server, and a process in a cgroup that is named as the kubelet would.
struct Pod {
    name: &'static str,
    uid: String,
    network: Namespace,
    cgroup: PathBuf,
    process: Child,
    _server: Upstream,
}

impl Pod {
    fn start(name: &'static str) -> Option<Self> {
        let uid = format!("{:032x}", fastrand::u128(..));
        let roots = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified", "/sys/fs/cgroup/pids"];
        let mut roots = roots.into_iter().map(Path::new);
        let cgroup = roots.find(|root| root.join("cgroup.procs").exists());
        let cgroup = cgroup.map(|root| root.join(format!("pod{uid}")));
        let Some(cgroup) = cgroup.filter(|cgroup| fs::create_dir(cgroup).is_ok()) else {
            cannot_run("it cannot make a cgroup");
            return None;
        };
        let network = Namespace::new();
        let process = network.enter(|| Command::new("sleep").arg("300").spawn().unwrap());
        fs::write(cgroup.join("cgroup.procs"), process.id().to_string()).unwrap();
        Some(Self { name, uid, _server: serve(&network), network, cgroup, process })
    }

    fn reply(&self) -> String {
        ask(&self.network)
    }
}

impl Drop for Pod {
    fn drop(&mut self) {
        drop(self.process.kill());
        drop(self.process.wait());
        drop(fs::remove_dir(&self.cgroup));
    }
}

fn address() -> SocketAddr {
    ([127, 0, 0, 1], 8000).into()
}

fn serve(network: &Namespace) -> Upstream {
    let events = chat::stream([CANARY]).into_iter().chain([String::new()]).flat_map(http::chunk);
    let wire = Vec::from_iter(http::SSE_HEAD.bytes().chain(events));
    network.enter(|| Upstream::start_at(address(), move |_, peer| drop(peer.try_send(&wire))))
}

/// Returns the reply's text, or nothing if there is none.
fn ask(network: &Namespace) -> String {
    let reply = network.enter(|| {
        let mut peer = Peer::new(TcpStream::connect(address()).ok()?);
        peer.try_send(http::chat_request()).ok()?;
        peer.message()
    });
    reply.map(|reply| reply.content()).unwrap_or_default()
}

#[test]
fn pods_are_followed_by_the_watch_and_stay_guarded_while_the_api_server_is_away() {
    let Some(network) = Network::new() else { return };
    let pods = ["chat", "web", "other-team"].map(Pod::start);
    let [Some(chat), Some(web), Some(other_team)] = &pods else { return };
    let api = network.host.enter(ApiServer::start);
    api.tell("ADDED", chat, "llm", "vllm");
    api.tell("ADDED", web, "llm", "nginx");
    api.tell("ADDED", other_team, "research", "vllm");
    let service = Service::new(&format!("when_down = 'refuse'\n{MASK_CANARY}{SELECTOR}"));
    api.write_kubeconfig(&service.path("kubeconfig"));
    let start = || {
        let mut command = service.daemon("run");
        command.env("KUBECONFIG", service.path("kubeconfig")).env("NODE_NAME", "node-7");
        network.host.enter(|| Guard::launch(&mut command, tempfile::tempdir().unwrap()))
    };
    let is_connected = || service.json("status")[0]["kubernetes"]["connected"] == true;

    let guard = start();
    eventually("the pod is guarded", || chat.reply() == MASKED);
    assert_eq!([web.reply(), other_team.reply()], [CANARY; 2]);
    assert!(service.ok("status").contains("pod llm/chat"));
    service.wait_for_record(r#""pod":"llm/chat""#);
    for request in api.server.seen().requests {
        let path = request.path();
        assert!(path.starts_with("/api/v1/pods?") && path.contains("spec.nodeName%3Dnode-7"));
    }

    api.tell("MODIFIED", web, "llm", "vllm");
    eventually("the new label counts", || web.reply() == MASKED);
    // A pod that is deleted by force still runs for a while.
    api.tell("DELETED", chat, "llm", "vllm");
    api.tell("MODIFIED", web, "llm", "nginx");
    eventually("the old label counts again", || web.reply() == CANARY);
    assert_eq!(chat.reply(), MASKED);

    api.tell("MODIFIED", web, "llm", "vllm");
    eventually("the new label counts", || web.reply() == MASKED);
    api.cluster.lock().is_away = true;
    eventually("status says that the server is away", || !is_connected());
    assert_eq!(web.reply(), MASKED);
    assert!(service.cli("doctor").1.contains("FAIL  kubernetes"));
    assert!(network.host.enter(|| metrics(&service)).contains("\nstreamguard_kubernetes_up 0\n"));
    guard.stop();
    let _guard = start();
    assert_eq!([web.reply(), other_team.reply()], [MASKED, CANARY]);
    api.cluster.lock().is_away = false;
    eventually("the server is back", is_connected);
}

#[test]
fn a_gate_that_cannot_attach_is_reported_and_the_gap_claims_no_more_than_the_pins_show() {
    let Some(network) = Network::new() else { return };
    let _server = serve(&network.remote);
    let table = format!("[[protect]]\nport = 8000\nnetns = '{}'", network.remote.path());
    let service = Service::new(&format!("when_down = 'refuse'\n{MASK_CANARY}{table}"));
    let start = || network.host.enter(|| service.start("run"));
    start().stop();
    let _guard = start();
    assert_eq!(ask(&network.remote), MASKED);
    assert!(service.ok("status").contains("gate: not attached"));
    assert!(service.cli("doctor").1.contains("FAIL  gate"));
    assert!(network.host.enter(|| metrics(&service)).contains("\nstreamguard_gate_up 0\n"));
    service.wait_for_record("shut in the 1 namespaces known before, and open in any other");

    for first_line in ["gate = false", "mode = 'monitor'"] {
        service.set_policy(&format!("{first_line}\nwhen_down = 'refuse'\n{table}"));
        service.ok("reload");
        assert_eq!(service.json("status")[0]["gate"], Value::Null, "{first_line}");
    }
}

#[test]
fn a_new_container_takes_over_and_the_old_one_leaves_only_when_drained_and_stopped() {
    let Some(network) = Network::new() else { return };
    let service =
        Service::new(&format!("when_down = 'refuse'\n{MASK_CANARY}[[protect]]\nport = 8000"));
    network.host.enter(|| {
        let _server = load::serve(address());
        let first = service.start("run --take-over");
        let mut later = Vec::new();
        let tally = load::during(address(), || {
            later.push(service.start("run --take-over"));
            // The kubelet sends SIGTERM while streams are still open.
            first.stop();
            later.push(service.start("run --take-over"));
            eventually("it has drained", || later[0].log().contains("waiting to be stopped"));
            later.remove(0).stop();
        });
        tally.assert_undisturbed();
        service.ok("probe ready");
        service.ok("audit verify");
    });
}

#[test]
fn a_policy_is_reloaded_when_its_config_map_changes_unless_it_is_wrong() {
    let Some(network) = Network::new() else { return };
    let _server = serve(&network.host);
    let service = Service::new("");
    // The kubelet writes a new folder, and then moves one link.
    let publish = |version: &str, rules: &str| {
        fs::create_dir(service.path(version)).unwrap();
        let policy = format!("{rules}\n[[protect]]\nport = 8000");
        fs::write(service.path(version).join("policy.toml"), policy).unwrap();
        symlink(version, service.path("..data_tmp")).unwrap();
        fs::rename(service.path("..data_tmp"), service.path("..data")).unwrap();
    };
    publish("..1", "");
    fs::remove_file(service.path("policy.toml")).unwrap();
    symlink("..data/policy.toml", service.path("policy.toml")).unwrap();
    let _guard = network.host.enter(|| service.start("run --watch"));
    assert_eq!(ask(&network.host), CANARY);
    publish("..2", MASK_CANARY);
    eventually("the rule applies", || ask(&network.host) == MASKED);
    publish("..3", "nonsense");
    service.wait_for_record("failed: the old policy stays");
    assert_eq!(ask(&network.host), MASKED);
}

#[test]
fn a_selector_that_no_pod_can_match_is_refused() {
    for (table, cause) in [
        ("pods = { namespace = 'LLM' }", "lower-case"),
        ("pods = { labels = { app = 'vllm*' } }", "matches exactly"),
        ("pods = { label = { app = 'vllm' } }", "unknown field `label`"),
        ("pods = {}\nprocess = 'vllm'", "either process or netns or pods"),
    ] {
        let policy = format!("[[protect]]\nport = 8000\n{table}");
        let error = guard_engine::Policy::parse(&policy, |_| unreachable!()).err().unwrap();
        assert!(error.to_string().contains(cause), "{table}: {error}");
    }
}

#[test]
fn the_chart_passes_its_lint_and_renders_a_valid_policy_and_few_privileges() {
    let Some(helm) = tool("STREAMGUARD_TEST_HELM") else { return };
    let chart = concat!(env!("CARGO_MANIFEST_DIR"), "/../packaging/helm/streamguard");
    let helm = |words: &str| {
        let output = Command::new(&helm).args(words.split(' ')).arg(chart).output().unwrap();
        assert!(output.status.success(), "{words}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    };
    let all = "--set sidecar.enabled=true,podMonitor.enabled=true,mode=monitor";
    for options in ["--set mode=enforce", all] {
        helm(&format!("lint --strict {options}"));
        let rendered = helm(&format!("template guard {options}"));
        let file =
            rendered.split_once("policy.toml: |\n").unwrap().1.split("\n---").next().unwrap();
        let policy = guard_engine::Policy::parse(file, |_| unreachable!()).unwrap();
        let has_all = options == all;
        assert_eq!(policy.service().protected_pods.len(), 1);
        assert_eq!([!policy.service().has_gate, policy.verdict().is_some()], [has_all; 2]);
        for part in ["kind: PodMonitor", "nvidia.com/gpu: 1"] {
            assert_eq!(rendered.contains(part), has_all, "{part}");
        }
        assert!(rendered.contains("verbs: [list, watch]") && !rendered.contains("privileged"));
    }
}
