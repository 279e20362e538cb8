//! How the other proxies are set up: one thread, no log, and each event passed on at once.

use std::fs;
use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use serde_json::json;

pub(super) struct Setting<'a> {
    pub(super) folder: &'a Path,
    pub(super) listen: SocketAddr,
    pub(super) server: SocketAddr,
}

impl Setting<'_> {
    pub(super) fn nginx(&self, binary: &Path, is_http2: bool) -> Result<Command> {
        let Self { folder, listen, server } = self;
        let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|name| format!("{name}_temp_path {name};"))
            .join(" ");
        // `grpc_pass` is the only way in which nginx 1.22 speaks HTTP/2 to a server.
        let (protocol, pass) = if is_http2 {
            ("http2", format!("grpc_pass grpc://{server};"))
        } else {
            (
                "",
                format!("proxy_pass http://{server}; proxy_http_version 1.1; proxy_buffering off;"),
            )
        };
        let configuration = format!(
            "daemon off; master_process off; pid nginx.pid;
             events {{ worker_connections 32768; }}
             http {{
                 access_log off; client_max_body_size 40m; client_body_buffer_size 40m; {temporary}
                 server {{
                     listen {listen} {protocol};
                     location / {{ {pass} }}
                 }}
             }}"
        );
        let mut command = self.command(binary, &configuration, "-e nginx.log -c settings -p")?;
        command.arg(folder);
        Ok(command)
    }

    pub(super) fn haproxy(&self, binary: &Path) -> Result<Command> {
        let Self { listen, server, .. } = self;
        let configuration = format!(
            "global
                 nbthread 1
             listen bench
                 mode http
                 option http-no-delay
                 timeout connect 10s
                 timeout client 10m
                 timeout server 10m
                 bind {listen}
                 server model {server}\n"
        );
        self.command(binary, &configuration, "-db -f settings")
    }

    pub(super) fn litellm(&self, binary: &Path) -> Result<Command> {
        let pattern =
            |name| json!({"pattern_type": "prebuilt", "pattern_name": name, "action": "MASK"});
        let patterns = ["us_ssn", "credit_card", "aws_access_key", "github_token"].map(pattern);
        let configuration = json!({
            "model_list": [{"model_name": "bench", "litellm_params": {
                "model": "openai/bench", "api_base": format!("http://{}/v1", self.server), "api_key": "none",
            }}],
            "guardrails": [{"guardrail_name": "filter", "litellm_params": {
                "guardrail": "litellm_content_filter", "mode": "post_call", "default_on": true, "patterns": patterns,
            }}],
        });
        let arguments = format!("--config settings --host 127.0.0.1 --port {}", self.listen.port());
        let mut command = self.command(binary, &configuration.to_string(), &arguments)?;
        command.env("LITELLM_MASTER_KEY", &*super::load::KEY);
        // Or it calls home.
        command.env("LITELLM_LOCAL_MODEL_COST_MAP", "True").env("DO_NOT_TRACK", "1");
        Ok(command)
    }

    fn command(&self, binary: &Path, configuration: &str, arguments: &str) -> Result<Command> {
        fs::write(self.folder.join("settings"), configuration)?;
        let mut command = Command::new(binary);
        command.args(arguments.split(' ')).current_dir(self.folder);
        Ok(command)
    }
}
