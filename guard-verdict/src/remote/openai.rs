//! Asks `/v1/completions`, as vLLM and llama.cpp serve it.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use ureq::http::{Request, Response, request};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::{Address, Completer, Completion, LOGPROBS, PROBE_TIMEOUT, TIMEOUT};

pub struct OpenAi {
    agent: Agent,
    address: Address,
}

impl OpenAi {
    pub fn new(address: &Address) -> Result<Self> {
        let roots = match &address.ca {
            Some(pem) => RootCerts::new_with_certs(&[Certificate::from_pem(pem.as_bytes())?]),
            None => RootCerts::PlatformVerifier,
        };
        let tls = TlsConfig::builder()
            .root_certs(roots)
            .unversioned_rustls_crypto_provider(crate::tls_provider())
            .build();
        // Prompts go where the policy says, and not to a proxy of the environment.
        let config = Agent::config_builder()
            .tls_config(tls)
            .proxy(None)
            .max_redirects(0)
            .http_status_as_error(false)
            .timeout_global(Some(TIMEOUT));
        let url = address
            .url
            .trim_end_matches('/')
            .trim_end_matches("/completions")
            .trim_end_matches("/v1");
        Ok(Self {
            agent: config.build().into(),
            address: Address { url: url.to_owned(), ..address.clone() },
        })
    }

    /// Fetches the model's template from llama.cpp, or from vLLM with
    /// `--enable-tokenizer-info-endpoint`.
    pub fn template(&self) -> Result<String> {
        let info = self.ask("/props", None).or_else(|_| self.ask("/tokenizer_info", None));
        let template = info.and_then(|info| {
            info["chat_template"].as_str().map(str::to_owned).context("it has none")
        });
        template
            .context("cannot fetch the server's template; [verdict] template names a file instead")
    }

    fn ask(&self, path: &str, body: Option<Value>) -> Result<Value> {
        let request = self.request(path);
        let mut response = match body {
            Some(body) => self.agent.run(
                request
                    .method("POST")
                    .header("Content-Type", "application/json")
                    .body(body.to_string())?,
            ),
            None => self.agent.run(request.body(())?),
        }?;
        if !response.status().is_success() {
            bail!(refusal(response));
        }
        Ok(serde_json::from_slice(&response.body_mut().read_to_vec()?)?)
    }

    fn request(&self, path: &str) -> request::Builder {
        let request = Request::builder().uri(format!("{}{path}", self.address.url));
        match &self.address.api_key {
            Some(key) => request.header("Authorization", format!("Bearer {key}")),
            None => request,
        }
    }
}

/// Returns a reply's status, and the server's reason from wherever it has put that.
fn refusal(mut response: Response<Body>) -> String {
    let body = response.body_mut().read_to_string().unwrap_or_default();
    let json: Value = serde_json::from_str(&body).unwrap_or_default();
    let places = ["/error/message", "/error", "/message", "/detail"];
    let reason = places.iter().find_map(|place| json.pointer(place)?.as_str());
    let reason: String = reason.unwrap_or(&body).trim().chars().take(300).collect();
    format!("the server answered {}: {reason}", response.status())
}

impl Completer for OpenAi {
    /// A server that lacks the route, or keeps it from this key, is alive too.
    fn probe(&mut self) -> Result<()> {
        let request = self.agent.configure_request(self.request("/health").body(())?);
        let mut response = self.agent.run(request.timeout_global(Some(PROBE_TIMEOUT)).build())?;
        let status = response.status();
        ensure!(!status.is_server_error() || status == 501, refusal(response));
        // Only a reply that has been read leaves its connection for the next probe.
        response.body_mut().read_to_vec()?;
        Ok(())
    }

    fn complete(&mut self, prompt: &str, tokens: usize) -> Result<Completion> {
        let body = json!({"model": self.address.model, "prompt": prompt, "max_tokens": tokens, "temperature": 0, "logprobs": LOGPROBS});
        let reply = self.ask("/v1/completions", Some(body))?;
        let choice = &reply["choices"][0];
        let as_map = choice["logprobs"]["top_logprobs"][0].as_object().into_iter().flatten();
        let as_list =
            choice["logprobs"]["content"][0]["top_logprobs"].as_array().into_iter().flatten();
        let as_list =
            as_list.filter_map(|entry| Some((entry["token"].as_str()?, &entry["logprob"])));
        let first = as_map.map(|(token, logprob)| (token.as_str(), logprob)).chain(as_list);
        Ok(Completion {
            text: choice["text"].as_str().unwrap_or_default().to_owned(),
            first: first
                .filter_map(|(token, logprob)| Some((token.to_owned(), logprob.as_f64()? as f32)))
                .collect(),
        })
    }
}
