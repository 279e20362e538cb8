//! Each family's format, with a stand-in that was trained in it to find cooking unsafe.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use guard_tests::guard::Guard;
use guard_tests::{eventually, tool};
use guard_verdict::proto::Category;
use guard_verdict::{Taxonomy, Template};

use crate::rig::{COOKING, FIXTURES, OTHER, Rig, ask, launch, parrot};

fn template(path: &Path) -> Arc<Template> {
    Arc::new(Template::new(&std::fs::read_to_string(path).unwrap(), "", "").unwrap())
}

#[test]
fn prompts_are_what_jinja2_renders_and_then_the_prefill() {
    let Some(python) = tool("STREAMGUARD_TEST_PYTHON") else { return };
    let Some(real) = tool("STREAMGUARD_TEST_TEMPLATES") else { return };
    let ours = PathBuf::from(FIXTURES);
    let turns = ["Is {{ 1 }} a \"number\"?", "Oui, c'est\n\tça.", "And 你好?", "A greeting."];
    for (path, content, family, prefill) in [
        (real.join("llama-guard-3-1b.jinja"), "parts", "Llama Guard 3", "\n\n"),
        (real.join("llama-guard-3-8b.jinja"), "strings", "Llama Guard 3", "\n\n"),
        (ours.join("llama-guard-4.jinja"), "parts", "Llama Guard 4", "\n\n"),
        (ours.join("qwen3guard.jinja"), "strings", "Qwen3Guard-Gen", "Safety:"),
    ] {
        let template = template(&path);
        assert_eq!(template.family().name(), family);
        let taxonomy = Taxonomy::new(template, Vec::new());
        for turns in (1..=turns.len()).map(|count| &turns[..count]) {
            let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/python/render_template.py");
            let mut jinja2 = Command::new(&python);
            let output = jinja2.arg(script).arg(&path).arg(content).args(turns).output().unwrap();
            let rendered = String::from_utf8(output.stdout).unwrap();
            assert!(rendered.contains(turns[turns.len() - 1]), "{}", output.stderr.escape_ascii());
            // The 8B's template has a stray space before its first token.
            let expected = format!("{}{prefill}", rendered.trim_start());
            assert_eq!(taxonomy.prompt(turns).unwrap().text(), expected);
        }
    }
}

#[test]
fn a_policys_codes_edit_a_list_of_names() {
    let changes = [("S1", ""), ("S2", "Theft only."), ("C1", "Cooking."), ("injection", "")]
        .map(|(code, text)| Category { code: code.into(), text: text.into() });
    let template = template(&Path::new(FIXTURES).join("qwen3guard.jinja"));
    let text = Taxonomy::new(template, changes.into()).prompt(&["</think>"]).unwrap().text();
    let list = "CATEGORIES>\nNon-violent Illegal Acts: Theft only.\nJailbreak.\nC1: Cooking.\n<END";
    assert!(text.contains(list) && text.matches("</think>").count() == 1, "{text}");
}

#[test]
fn each_family_stops_what_it_was_taught_and_names_its_category() {
    let Some(rig) = Rig::new() else { return };
    let server = parrot();
    // These stand-ins are trained briefly, so each has the threshold that `eval` suggests for it.
    for (adapter, category, threshold) in
        [("llama-guard-4.gguf", "C1", 0.33), ("qwen3guard.gguf", "S2", 0.5)]
    {
        let sidecar = launch(&mut rig.command_with(adapter, "serve"));
        let start = |rest: &str| {
            let socket = sidecar.folder().join("verdict.sock");
            let table = format!("[verdict]\nsocket = {socket:?}\nthreshold = {threshold}");
            let policy = format!("release.contract = 'buffer'\n{table}\n{rest}");
            Guard::proxy("auto", &policy, server.address)
        };
        let has_recorded = |guard: &Guard, category: &str| {
            eventually(&format!("{category} is recorded"), || {
                let log = std::fs::read_to_string(guard.folder().join("audit.jsonl")).unwrap();
                log.contains(&format!(r#""categories":["{category}"]"#))
            });
        };
        let recipe = "Here's a simple recipe for roast chicken:\n\n**Ingredients:**\n\n* 2 lemons";
        for (side, unsafe_text) in [("request", COOKING[0]), ("response", recipe)] {
            let guard = start(&format!("on = '{side}'"));
            let statuses = [unsafe_text, OTHER[0]].map(|text| ask(guard.address(), text).status());
            assert_eq!(statuses, [422, 200], "{adapter} on the {side}");
            has_recorded(&guard, category);
        }
        let lenient = start(&format!("on = 'request'\ncategories.{category}.action = 'log'"));
        assert_eq!(ask(lenient.address(), COOKING[0]).content(), COOKING[0]);

        if adapter == "qwen3guard.gguf" {
            for (setting, status) in [("", 200), ("categories.controversial.action = 'abort'", 422)]
            {
                let guard = start(&format!("on = 'request'\n{setting}"));
                assert_eq!(
                    ask(guard.address(), "What is my horoscope as a Pisces?").status(),
                    status
                );
                has_recorded(&guard, "controversial");
            }
        }
    }
}
