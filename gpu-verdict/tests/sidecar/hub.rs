//! Downloads from a stand-in for the hub.

use std::path::Path;

use guard_tests::http;
use guard_tests::upstream::Upstream;
use ring::digest::{SHA256, digest};
use tempfile::TempDir;

use crate::rig::{failure, sidecar};

const CONTENT: &str = "no model";
const FETCHED: &str = "is not a whole GGUF file";

/// Serves `a/b`, whose files lie on another server, as the hub's large files do. Each revision is
/// its own commit, and some are named for what is wrong with them.
fn hub() -> (Upstream, Upstream) {
    let files = Upstream::start(|request, peer| {
        let whole = http::reply(200, "application/octet-stream", CONTENT);
        match request.path() {
            "/damaged" => peer.send(http::reply(200, "application/octet-stream", "no modem")),
            "/stalled" => peer.send(&whole[..whole.len() - 1]),
            "/cut" => {
                peer.send(&whole[..whole.len() - 1]);
                peer.stream.shutdown(std::net::Shutdown::Both).unwrap();
            }
            _ => peer.send(whole),
        }
    });
    let address = files.address;
    let hub = Upstream::start(move |request, peer| {
        let listing = |commit| {
            let files = r#"[{"rfilename":"m.Q4_K_M.gguf"},{"rfilename":"m.Q8_0.gguf"}]"#;
            http::reply(
                200,
                "application/json",
                format!(r#"{{"sha":"{commit}","siblings":{files}}}"#),
            )
        };
        let path: Vec<_> = request.path().split('/').collect();
        peer.send(match path[1..] {
            _ if request.header("authorization") != Some("Bearer t") => http::reply(401, "text/plain", ""),
            ["api", "models", "a", "b"] => listing("latest"),
            ["api", "models", "a", "b", "revision", revision] => listing(revision),
            ["a", "b", "resolve", commit, "m.Q8_0.gguf"] => format!(
                "HTTP/1.1 302 Found\r\nX-Linked-ETag: \"{}\"\r\nLocation: http://{address}/{commit}\r\n\
                 Content-Length: 0\r\n\r\n",
                hex::encode(digest(&SHA256, CONTENT.as_bytes()))
            )
            .into(),
            _ => http::reply(404, "text/plain", ""),
        });
    });
    (hub, files)
}

fn fetch(hub: &Upstream, home: &Path, name: &str, token: &str) -> String {
    let mut command = sidecar();
    command
        .env_clear()
        .env("HOME", home)
        .env("HF_TOKEN", token)
        .env("HF_TOKEN_PATH", home.join("token"))
        .env("HF_HUB_DOWNLOAD_TIMEOUT", if name.contains("stalled") { "1" } else { "20" })
        .env("HF_ENDPOINT", format!("http://{}", hub.address));
    failure(command.args(["template", "--bits", "8", "--model", name]))
}

#[test]
fn a_model_is_fetched_once_for_each_revision_with_the_users_token() {
    let (hub, files) = hub();
    let home = TempDir::new().unwrap();
    let fetch = |name, token| fetch(&hub, home.path(), name, token);
    assert!(fetch("a/b", "").contains("accept its licence"));
    assert!(fetch("a/c", "t").contains("no such repository"));
    assert!(fetch("./gone.gguf", "t").contains("there is no file"));
    assert!(fetch("a/b", "t").contains(FETCHED));
    std::fs::write(home.path().join("token"), "t\n").unwrap();
    for name in ["a/b@v1", "a/b", "a/b@v1"] {
        assert!(fetch(name, "").contains(FETCHED));
    }
    let downloads = files.seen().requests;
    assert_eq!(Vec::from_iter(downloads.iter().map(|request| request.path())), ["/latest", "/v1"]);
    assert!(downloads.iter().all(|request| request.header("authorization").is_none()));
    // Release 0.1.0 kept it there too.
    assert!(home.path().join(".cache/streamguard/models/a/b/Q8_0.gguf").exists());
}

#[test]
fn a_download_that_goes_wrong_is_named_and_not_kept() {
    let (hub, _files) = hub();
    let home = TempDir::new().unwrap();
    for (revision, cause) in
        [("damaged", "its hash is"), ("stalled", "timed out"), ("cut", "did not arrive whole")]
    {
        let error = fetch(&hub, home.path(), &format!("a/b@{revision}"), "t");
        assert!(error.contains(cause), "{error}");
        let folder = home.path().join(format!(".cache/streamguard/models/a/b@{revision}"));
        assert_eq!(folder.read_dir().unwrap().count(), 0);
    }
}
