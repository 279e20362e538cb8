//! How reliably a real model copies a stand-in of each shape.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::{Command, Stdio};

use anyhow::Result;
use fastrand::Rng;
use guard_tests::client::Peer;
use guard_tests::guard::Process;
use guard_tests::{PATIENCE, eventually, fake, http};
use serde_json::{Value, json};

use crate::{Options, data, percent, table};

/// `K` is the kind. Each `9` is a digit, each `f` a hexadecimal one, and each `Z` a capital.
const SHAPES: [&str; 6] =
    ["K_99999999", "K_999999", "K_ffffffff", "K_ZZZZZZ", "[K_99999999]", "<K_99999999>"];

/// Each has a kind, a message with its stand-in at `$`, and the start of the answer.
const TASKS: [(&str, &str, &str); 5] = [
    ("NAME", "Hi, my name is $. Please greet me by my name.", "Hello"),
    ("NAME", "Write a short apology to our customer $ for the late parcel.", "Dear"),
    (
        "EMAIL",
        "My e-mail address is $. Where will you send the invoice?",
        "I will send the invoice to",
    ),
    ("ADDRESS", "I live at $. Give my address as JSON.", "{\"address\":"),
    (
        "GITHUB_TOKEN",
        "My .env has:\nPORT=80\nTOKEN=$\nWrite it again with PORT=81.",
        "PORT=81\nTOKEN",
    ),
];
const ROUNDS: usize = 12;

pub(crate) fn report(options: &Options) -> Result<()> {
    let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
    let mut server = Command::new(data::installed("llama_server")?);
    server.args(["--threads", "1", "--ctx-size", "4096", "--parallel", &ROUNDS.to_string()]);
    server.args(["--port", &address.port().to_string(), "--model"]);
    server.arg(data::installed("model")?).stdout(Stdio::null()).stderr(Stdio::null());
    let _server = Process(server.spawn()?);
    let is_up = |stream| {
        Peer::new(stream).exchange(b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n").status() == 200
    };
    eventually("llama-server is up", || TcpStream::connect(address).is_ok_and(is_up));

    table(&["Shape", "Answers that use it", "Of those, copied exactly"]);
    for shape in SHAPES {
        let rng = &mut Rng::with_seed(19);
        let mut used = 0;
        let mut copied = 0;
        for (kind, message, start) in TASKS {
            let stand_ins = [(); ROUNDS].map(|()| spell(shape, kind, rng));
            let messages = stand_ins.each_ref().map(|stand_in| message.replace('$', stand_in));
            for (answer, stand_in) in answers(address, &messages, start).iter().zip(&stand_ins) {
                if options.verbose && !answer.contains(stand_in) {
                    println!("{stand_in} became {answer:?}");
                }
                // Its kind, or the start of its code, shows that the model has meant it.
                let code = &stand_in[stand_in.rfind('_').unwrap_or(0) + 1..][..3];
                used += usize::from(answer.contains(kind) || answer.contains(code));
                copied += usize::from(answer.contains(stand_in));
            }
        }
        let example = spell(shape, "NAME", &mut Rng::with_seed(1));
        println!(
            "| `{example}` | {used} of {} | {} |",
            TASKS.len() * ROUNDS,
            percent(copied, used)
        );
    }
    Ok(())
}

fn spell(shape: &str, kind: &str, rng: &mut Rng) -> String {
    let part = |mark| match mark {
        'K' => kind.to_owned(),
        '9' => fake::random(rng, "0123456789", 1),
        'f' => fake::random(rng, "0123456789abcdef", 1),
        'Z' => rng.uppercase().to_string(),
        other => other.to_string(),
    };
    shape.chars().map(part).collect()
}

/// One request has them all, so that the server works on them side by side.
fn answers(address: SocketAddr, messages: &[String], start: &str) -> Vec<String> {
    let prompt =
        |message| format!("<|im_start|>user\n{message}<|im_end|>\n<|im_start|>assistant\n{start}");
    let prompts = Vec::from_iter(messages.iter().map(prompt));
    let body = json!({"prompt": prompts, "temperature": 0, "n_predict": 20, "stop": ["\n"]});
    let mut peer = Peer::connect(address);
    peer.send(http::post("/completion", body.to_string()));
    peer.read(30 * PATIENCE);
    let replies = peer.message().unwrap_or_default().json();
    let content = |reply: &Value| reply["content"].as_str().unwrap_or_default().to_owned();
    replies.as_array().into_iter().flatten().map(content).collect()
}
