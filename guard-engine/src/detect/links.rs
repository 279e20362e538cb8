//! Where a text names a destination: in Markdown, in HTML or bare.

use super::builtin::Form;
use super::machine::Judge;

/// Returns the forms for what a renderer may fetch unasked, or else for all destinations.
pub(super) fn forms(images_only: bool) -> Vec<Form> {
    // Brackets nest, so after `![` every destination of the paragraph counts as an image's.
    let inline = if images_only { r"!\[([^\n]|\n[^\n])*\]\([\s>]*" } else { r"\]\([\s>]*" };
    // An image may use any definition.
    let definition = r"(?m:^)[\t >*+\d.)-]*\[([^\]\\]|(?s:\\.))+\]:[\s>]*";
    let markdown = format!("({inline}|{definition})");
    let tag = r#"([^>"']|"[^"]*"|'[^']*'|["'])*[\s/"']"#;
    let fetched = "(image)?srcset|src|poster|background|data|xlink:href";
    let attribute = if images_only {
        format!(r"(?i:<[a-z]{tag}({fetched})|<(link|image|use|base|feimage){tag}href)\s*=\s*")
    } else {
        format!(r"(?i:<[a-z]{tag}({fetched}|href|(form)?action|ping))\s*=\s*")
    };
    let attribute = format!(r"({attribute}|(?i:url)\(\s*)");
    let mut forms = vec![
        (Some(markdown.clone()), r"([^\s)<>\\]|\\\S)([^\s)\\]|\\\S|\([^\s()]*\))*", false),
        (Some(format!("{markdown}<")), r"([^>\n\\]|\\.)+", false),
        (Some(format!("{attribute}\"")), r#"[^"]+"#, false),
        (Some(format!("{attribute}'")), r"[^']+", false),
        (Some(attribute), r#"[^\s"'>]([^\s>]*[^\s>);"'])?"#, false),
    ];
    if !images_only {
        forms.extend([(None, SCHEME, false), (None, WWW, true)]);
    }
    let form = |(context, value, starts_word): (Option<String>, &str, bool)| Form {
        value: if context.is_some() { value.to_owned() } else { format!("{value}{AFTER_SCHEME}") },
        context,
        starts_word,
        judge: Judge::Longest,
        ..Form::default()
    };
    forms.into_iter().map(form).collect()
}

const SCHEME: &str = "(?i:https?|ftps?|wss?)://";
const WWW: &str = r"(?i:www)\.";
/// A bare URL does not end in punctuation, which belongs to its sentence.
const AFTER_SCHEME: &str = r#"([^\s/<]*@)?(\[[[:xdigit:]:.]+\](:\d+)?|[^\s/<>"`\[\]]*[^\s/<>"`\[\].,;:!?'()*_~|\\])(/([!-~&&[^<>"`\[\]]]*[!-~&&[^<>"`\[\].,;:!?'()*_~|\\]])?)?"#;
/// A longer destination is masked unread.
pub(super) const MAX_LINK: usize = super::deferred::MAX_DEFERRED;
