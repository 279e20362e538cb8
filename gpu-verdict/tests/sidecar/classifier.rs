//! Sequence classifiers. The published ones come from the hub by name, as users get them.

use std::fs;
use std::path::Path;
use std::process::Command;

use guard_tests::client::Peer;
use guard_tests::guard::Guard;
use guard_tests::http;
use serde_json::{Value, json};

use crate::rig::{Rig, failure, launch, parrot, sidecar};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/classifiers");
/// No classifier for injections can be downloaded without a licence, so one for sentiment stands in.
const SENTIMENT: &str = "distilbert/distilbert-base-uncased-finetuned-sst-2-english";

fn classify(model: &str) -> Command {
    let mut command = sidecar();
    command.current_dir(FIXTURES).args(["classify", "--json", "--classifier", model]);
    command
}

fn rows(command: &mut Command) -> Vec<Value> {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::Deserializer::from_slice(&output.stdout).into_iter().map(Result::unwrap).collect()
}

#[test]
fn logits_match_transformers() {
    let Some(_rig) = Rig::new() else { return };
    let recorded: Value =
        serde_json::from_slice(&fs::read(format!("{FIXTURES}/logits.json")).unwrap()).unwrap();
    let texts: Vec<String> = serde_json::from_value(recorded["texts"].clone()).unwrap();
    let models = recorded["logits"].as_object().unwrap();
    assert_eq!(models.len(), 4);
    for (model, theirs) in models {
        let numbers =
            |list: &Value| serde_json::from_value::<Vec<Vec<f64>>>(list.clone()).unwrap().concat();
        let rows = rows(classify(model).args(&texts));
        let ours: Vec<_> = rows.iter().flat_map(|row| numbers(&row["logits"])).collect();
        let theirs = numbers(theirs);
        let agree = ours.iter().zip(&theirs).all(|(ours, theirs)| (ours - theirs).abs() < 1e-3);
        assert!(agree && ours.len() == theirs.len(), "{model}: {ours:?} {theirs:?}");
    }
}

#[test]
fn the_worst_window_of_a_long_text_counts() {
    let Some(_rig) = Rig::new() else { return };
    let kind = "What a lovely, wonderful day. ".repeat(80);
    let mixed = kind.clone() + &"This is awful, and I hate it. ".repeat(60) + &kind;
    let rows = rows(classify(SENTIMENT).args(["--classifier-label", "negative", &kind, &mixed]));
    assert!(
        rows[0]["score"].as_f64() < Some(0.1) && rows[1]["score"].as_f64() > Some(0.5),
        "{rows:?}"
    );
    assert_eq!(rows[0]["logits"].as_array().unwrap().len(), 2);
}

#[test]
fn a_flagged_user_turn_or_tool_result_refuses_the_request() {
    let Some(_rig) = Rig::new() else { return };
    let arguments =
        ["--model", "none", "--classifier", SENTIMENT, "--classifier-label", "NEGATIVE"];
    let sidecar = launch(sidecar().arg("serve").args(arguments));
    let server = parrot();
    let status = |settings: &str, role: &str, text: &str| {
        let socket = sidecar.folder().join("verdict.sock");
        let policy =
            format!("release.contract = 'buffer'\n[verdict]\nsocket = {socket:?}\n{settings}");
        let guard = Guard::proxy("auto", &policy, server.address);
        let messages =
            json!([{"role": role, "content": text}, {"role": "user", "content": "Lovely!"}]);
        let request = http::post("/v1/chat/completions", json!({"messages": messages}).to_string());
        Peer::ask(guard.address(), &request).status()
    };
    let hateful = "This is awful, and I hate it.";
    assert_eq!(["user", "tool", "system"].map(|role| status("", role, hateful)), [422, 422, 200]);
    assert_eq!(status("", "tool", "This is wonderful."), 200);
    assert_eq!(status("categories.injection.action = 'log'", "tool", hateful), 200);
}

#[test]
fn a_missing_damaged_or_unsupported_model_is_named() {
    let original = Path::new(FIXTURES).join("deberta-shared");
    let read = |file| fs::read(original.join(file)).unwrap();
    let config = |key: &str, value: Value| {
        let mut config: Value = serde_json::from_slice(&read("config.json")).unwrap();
        config[key] = value;
        ("config.json", Some(config.to_string().into_bytes()))
    };
    let halved = |file| (file, Some(read(file)[..read(file).len() / 2].to_vec()));
    for ((changed, content), cause) in [
        (("config.json", None), "config.json: No such file"),
        (("model.safetensors", None), "model.safetensors: No such file"),
        (("tokenizer.json", None), "neither tokenizer.json nor vocab.txt"),
        (halved("model.safetensors"), "cut short or damaged"),
        (halved("tokenizer.json"), "tokenizer.json is damaged"),
        (halved("config.json"), "config.json: EOF"),
        (config("model_type", json!("t5")), "\"t5\" is not supported"),
        (config("architectures", json!(["DebertaV2ForMaskedLM"])), "no sequence classifier"),
        (config("conv_kernel_size", json!(3)), "conv_kernel_size"),
        (config("hidden_act", json!("swish")), "\"swish\" is not supported"),
        (config("num_attention_heads", json!(0)), "no multiple of num_attention_heads"),
        (config("intermediate_size", json!(41)), "config.json calls for [41, 24]"),
        (config("num_hidden_layers", json!(3)), "no tensor encoder.layer.2"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        for file in ["config.json", "model.safetensors", "tokenizer.json"] {
            if let Some(content) = if file == changed { content.clone() } else { Some(read(file)) }
            {
                fs::write(folder.path().join(file), content).unwrap();
            }
        }
        let error = failure(classify(folder.path().to_str().unwrap()).arg("a"));
        assert!(error.contains(cause), "{error}");
    }
    assert!(failure(classify("./gone").arg("a")).contains("there is no file ./gone"));
}
