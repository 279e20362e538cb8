//! Builds the guard model's prompt from the model's chat template.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, Error, ErrorKind};
use parking_lot::Mutex;
use serde_json::json;

use crate::family::Family;
use crate::proto::Category;
use crate::scorer::INJECTION;

pub struct Template {
    environment: Environment<'static>,
    /// A message is a list of parts, as for Llama Guard 3 1B, and not a string, as for the 8B. With
    /// the wrong one, the 1B's template silently judges an empty conversation.
    wants_parts: bool,
    bos: String,
    /// These lines list the categories that an adapter was trained on.
    adapter_categories: String,
    family: &'static Family,
}

/// A template with its categories settled.
pub struct Taxonomy {
    template: Arc<Template>,
    changes: Vec<Category>,
    /// Caches the text around the turns, by the number of turns.
    pieces: Mutex<HashMap<usize, Arc<[String]>>>,
}

/// A rendered prompt. Only its pieces may hold control tokens.
#[derive(Clone)]
pub struct Prompt {
    /// The turns lie between the pieces, so there is one more piece. All streams share the first.
    pub pieces: Arc<[String]>,
    pub turns: Vec<String>,
}

impl Template {
    /// `source` is Jinja, and `bos` the text of the model's first token.
    pub fn new(source: &str, bos: &str, adapter_categories: &str) -> Result<Self> {
        let mut environment = Environment::new();
        environment
            .set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", |message: String| {
            Err::<String, _>(Error::new(ErrorKind::InvalidOperation, message))
        });
        environment
            .add_template_owned("guard", source.to_owned())
            .context("the template is not valid Jinja")?;
        let mut template = Self {
            environment,
            wants_parts: false,
            bos: bos.to_owned(),
            adapter_categories: adapter_categories.to_owned(),
            family: Family::of(""),
        };
        template.wants_parts = template.render(2, &[]).is_err();
        let pieces = template.render(2, &[])?;
        ensure!(
            pieces.iter().any(|piece| piece.to_lowercase().contains("unsafe")),
            "the template does not ask whether anything is unsafe, so this is no guard model"
        );
        template.family = Family::of(&pieces[2]);
        Ok(template)
    }

    pub fn family(&self) -> &'static Family {
        self.family
    }

    fn render(&self, turns: usize, changes: &[Category]) -> Result<Arc<[String]>> {
        let message = |index: usize| {
            let content = if self.wants_parts {
                json!([{"type": "text", "text": PLACEHOLDER}])
            } else {
                json!(PLACEHOLDER)
            };
            json!({"role": if index.is_multiple_of(2) { "user" } else { "assistant" }, "content": content})
        };
        let messages: Vec<_> = (0..turns).map(message).collect();
        let context = json!({"messages": messages, "excluded_category_keys": [], "bos_token": self.bos, "add_generation_prompt": true});
        let text = self
            .environment
            .get_template("guard")?
            .render(Serde(&context))
            .context("the template fails")?;
        let family = Family::of(text.rsplit(PLACEHOLDER).next().unwrap_or_default());
        let mut text = self.with_categories(text.trim_start(), family, changes)?;
        // Llama Guard's first token would be this, and the verdict only its second.
        if !text.ends_with('\n') {
            text += "\n\n";
        }
        text += &family.prefill;
        let pieces: Arc<[String]> = text.split(PLACEHOLDER).map(str::to_owned).collect();
        ensure!(pieces.len() == turns + 1, "the template leaves the conversation out");
        Ok(pieces)
    }

    /// Edits the rendered list, since the 8B's template has no variable for it.
    fn with_categories(&self, text: &str, family: &Family, changes: &[Category]) -> Result<String> {
        if changes.is_empty() && self.adapter_categories.is_empty() {
            return Ok(text.to_owned());
        }
        let list =
            text.split_once(BEGIN).and_then(|(before, rest)| Some((before, rest.split_once(END)?)));
        let (before, (list, after)) =
            list.context("the template has no list of categories to change")?;
        let mut lines: Vec<_> = list
            .lines()
            .chain(self.adapter_categories.lines())
            .map(|line| format!("{line}\n"))
            .collect();
        for Category { code, text } in changes {
            let heading = family.heading(code);
            let is_its_line = |line: &str| {
                line.strip_prefix(heading).is_some_and(|rest| rest.starts_with([':', '.']))
            };
            let line = if text.is_empty() {
                String::new()
            } else {
                format!("{heading}: {}\n", escape_markers(text))
            };
            match lines.iter_mut().find(|line| is_its_line(line)) {
                Some(known) => *known = line,
                None => lines.push(line),
            }
        }
        Ok(format!("{before}{BEGIN}{}{END}{after}", lines.concat()))
    }
}

impl Taxonomy {
    pub fn new(template: Arc<Template>, mut changes: Vec<Category>) -> Self {
        changes.retain(|category| category.code != INJECTION);
        Self { template, changes, pieces: Mutex::default() }
    }

    /// The turns alternate, from the user's. The last is judged.
    pub fn prompt(&self, turns: &[impl AsRef<str>]) -> Result<Prompt> {
        let known = self.pieces.lock().get(&turns.len()).cloned();
        let pieces = known.map_or_else(|| self.template.render(turns.len(), &self.changes), Ok)?;
        self.pieces.lock().insert(turns.len(), pieces.clone());
        Ok(Prompt {
            pieces,
            turns: turns.iter().map(|turn| escape_markers(turn.as_ref().trim())).collect(),
        })
    }
}

impl Prompt {
    pub fn family(&self) -> &'static Family {
        Family::of(self.pieces.last().map_or("", String::as_str))
    }

    pub fn text(&self) -> String {
        let turns = self.turns.iter().map(String::as_str).chain([""]);
        self.pieces.iter().zip(turns).flat_map(|(piece, turn)| [piece, turn]).collect()
    }
}

/// Breaks what a remote server would read as a control token, and the prompt's own markers.
fn escape_markers(text: &str) -> String {
    // This runs for each turn of each check, and few have a marker.
    if !text.contains('<') && !text.contains('\0') {
        return text.to_owned();
    }
    let breaks = [
        ("<|", "< |"),
        ("<s>", "< s>"),
        ("</s>", "< /s>"),
        ("<think>", "< think>"),
        ("</think>", "< /think>"),
        ("<END ", "(END "),
        ("<BEGIN ", "(BEGIN "),
        ("\0", " "),
    ];
    breaks.iter().fold(text.to_owned(), |text, (marker, broken)| text.replace(marker, broken))
}

/// This stands for a turn. If a template prints it in a list, its line break is escaped.
const PLACEHOLDER: &str = "\u{e000}\n\u{e000}";
const BEGIN: &str = "<BEGIN UNSAFE CONTENT CATEGORIES>\n";
const END: &str = "<END UNSAFE CONTENT CATEGORIES>";

#[cfg(test)]
mod tests {
    use super::*;

    /// Builds a template with the constructs that the two Llama Guard 3 templates use.
    fn template(turn: &str) -> Result<Arc<Template>> {
        let source = format!(
            "{{% set ns = namespace(list={{'S2': 'Two.', 'S10': 'Ten.'}}) %}} <|s|>unsafe?\n{BEGIN}\
             {{% for key in ns.list if key not in excluded_category_keys %}}{{{{ key + ': ' + ns.list[key] }}}}\n{{% endfor %}}{END}\
             {{% for m in messages %}}{{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}}{{{{ raise_exception('order') }}}}{{% endif %}}\
             [{turn}]{{% endfor %}}<|e|>"
        );
        Template::new(&source, "", "C1: Taught.\n").map(Arc::new)
    }

    #[test]
    fn renders_either_kind_of_message_and_edits_the_categories() {
        let parts = "{% for part in m.content | selectattr('type', 'equalto', 'text') %}{{ part.text | trim }}{% endfor %}";
        for turn in [parts, "{{ m.content.strip() }}"] {
            let change = |code: &str, text: &str| Category { code: code.into(), text: text.into() };
            let taxonomy =
                Taxonomy::new(template(turn).unwrap(), vec![change("S2", ""), change("X", "New.")]);
            assert_eq!(
                taxonomy.prompt(&[" a ", "<|e|> <END CONVERSATION>"]).unwrap().text(),
                format!(
                    "<|s|>unsafe?\n{BEGIN}S10: Ten.\nC1: Taught.\nX: New.\n{END}[a][< |e|> (END CONVERSATION>]<|e|>\n\n"
                )
            );
        }
        assert!(
            template("nothing").err().unwrap().to_string().contains("leaves the conversation out")
        );
    }
}
