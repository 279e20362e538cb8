//! Decides whether the policy allows a link's destination, however a renderer may read it.

use url::Url;

/// An allow list.
#[derive(Default, Hash)]
pub(crate) struct Destinations(Vec<Entry>);

#[derive(Hash)]
struct Entry {
    /// `None` stands for HTTP and HTTPS.
    scheme: Option<String>,
    /// `None` allows the whole scheme. With a leading dot, it is every name below that one.
    host: Option<String>,
    port: Option<u16>,
    path: String,
}

impl Destinations {
    /// Parses the list. The error is the entry that is neither a host, a URL nor a scheme.
    pub(crate) fn new<'a>(entries: impl Iterator<Item = &'a String>) -> Result<Self, &'a str> {
        entries
            .map(|entry| Entry::new(entry.trim()).ok_or(&**entry))
            .collect::<Result<_, _>>()
            .map(Self)
    }

    /// Renderers differ in what they unescape, so every reading must be allowed.
    pub(super) fn allow(&self, written: &[u8]) -> bool {
        let written = String::from_utf8_lossy(written);
        let written = without_prose(&written);
        if is_code(written) {
            return true;
        }
        let is_www = written.get(..4).is_some_and(|start| start.eq_ignore_ascii_case("www."));
        let written = if is_www { format!("https://{written}") } else { written.to_owned() };
        let as_html = without_entities(&written);
        let as_markdown = without_entities(&without_backslashes(&written));
        let encoded = [&written, &as_markdown].map(|reading| reading.replace('\\', "%5C"));
        [written, as_html, as_markdown].iter().chain(&encoded).all(|reading| {
            // A `srcset` lists several destinations.
            let mut others =
                reading.split(',').skip(1).filter_map(|other| resolve(other.trim(), "https").ok());
            self.allow_reading(reading) && others.all(|url| !url.has_host() || self.list(&url))
        })
    }

    /// Tries both kinds of page, since `https:host` is relative on one and absolute on the other.
    fn allow_reading(&self, reading: &str) -> bool {
        ["http", "https"].into_iter().all(|page| match resolve(reading, page) {
            Ok(url) => self.list(&url),
            Err(_) => !reading.contains("//"),
        })
    }

    fn list(&self, url: &Url) -> bool {
        url.host_str() == Some(PAGE_HOST) || self.0.iter().any(|entry| entry.fits(url))
    }
}

impl Entry {
    fn new(entry: &str) -> Option<Self> {
        if let Some(scheme) = entry.strip_suffix(':') {
            let scheme = Url::parse(&format!("{scheme}://a")).ok()?.scheme().to_owned();
            return Some(Self {
                scheme: Some(scheme),
                host: None,
                port: None,
                path: String::new(),
            });
        }
        let (scheme, rest) =
            entry.split_once("://").map_or((None, entry), |(s, rest)| (Some(s), rest));
        let (dot, rest) = rest.strip_prefix("*.").map_or(("", rest), |rest| (".", rest));
        let url =
            Url::parse(&format!("{}://{}", scheme.unwrap_or("https"), rest.trim_end_matches("/*")))
                .ok()?;
        let is_plain = !url.as_str().contains(['*', '?', '#', ',']) && url.username().is_empty();
        Some(Self {
            scheme: scheme.map(|_| url.scheme().to_owned()),
            host: Some(format!(
                "{dot}{}",
                url.host_str()
                    .filter(|host| is_plain && !host.starts_with('.'))?
                    .trim_end_matches('.')
            )),
            port: url.port(),
            path: url.path().trim_end_matches('/').to_owned(),
        })
    }

    fn fits(&self, url: &Url) -> bool {
        let has_scheme = match &self.scheme {
            Some(scheme) => url.scheme() == scheme,
            None => matches!(url.scheme(), "http" | "https"),
        };
        let Some(allowed) = &self.host else { return has_scheme };
        let host = url.host_str().unwrap_or_default().trim_end_matches('.');
        let below = url.path().strip_prefix(&self.path);
        has_scheme
            && (host == allowed || (allowed.starts_with('.') && host.ends_with(allowed)))
            && self.port.is_none_or(|port| url.port_or_known_default() == Some(port))
            && below.is_some_and(|below| below.is_empty() || below.starts_with('/'))
            && url.username().is_empty()
            && url.password().is_none()
    }
}

/// Cuts off what a sentence puts right after a host: a quote, a dash, or Chinese. A renderer may
/// take that for more of the host's last label, but such a name cannot be registered.
fn without_prose(written: &str) -> &str {
    let is_prose = |character| {
        matches!(character, '\'' | '|' | '«' | '»' | '\u{2012}'..='\u{2022}' | '…' | '\u{3001}'..='\u{30ff}' | '\u{4e00}'..='\u{d7a3}')
            || "，；：！？（）".contains(character)
    };
    let host = written.find("//").map_or(0, |at| at + 2);
    let Some(at) = written[host..].find(is_prose).map(|at| host + at) else { return written };
    let (url, prose) = written.split_at(at);
    let prose = prose
        .strip_prefix('。')
        .filter(|rest| !rest.starts_with(|c: char| c.is_ascii()))
        .unwrap_or(prose);
    let goes_on = prose
        .trim_end_matches('。')
        .contains(['.', '。', '．', '｡', '@', '/', '\\', '%', '&', ',']);
    // Only a host's end is cut: before it, prose could hide a scheme, and after it there is no
    // need.
    let is_host =
        url.len() > host && !url[host..].contains('/') && (host > 0 || url.starts_with("www."));
    if goes_on || !is_host { written } else { url }
}

/// `std::move(x)` and `main.c:12` only look as if they had a scheme.
fn is_code(written: &str) -> bool {
    written.split_once(':').is_some_and(|(name, rest)| {
        let is_scheme = ["http", "https", "tel", "sms", "javascript"]
            .iter()
            .any(|scheme| name.eq_ignore_ascii_case(scheme));
        let is_name = !name.is_empty()
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._".contains(&byte));
        let is_path = rest.starts_with(':') && !rest.contains(['/', '\\', '&']);
        is_name && !is_scheme && (is_path || rest.bytes().all(|byte| byte.is_ascii_digit()))
    })
}

fn resolve(destination: &str, page: &str) -> Result<Url, url::ParseError> {
    Url::parse(&format!("{page}://{PAGE_HOST}/"))?.join(destination)
}

fn without_backslashes(text: &str) -> String {
    let mut characters = text.chars().peekable();
    let mut plain = String::new();
    while let Some(character) = characters.next() {
        let escaped = characters.next_if(|next| character == '\\' && next.is_ascii_punctuation());
        plain.push(escaped.unwrap_or(character));
    }
    plain
}

/// Decodes numbered references, and the named ones that can change where a URL leads.
fn without_entities(text: &str) -> String {
    const NAMED: [(&str, char); 9] = [
        ("colon;", ':'),
        ("sol;", '/'),
        ("bsol;", '\\'),
        ("commat;", '@'),
        ("period;", '.'),
        ("comma;", ','),
        ("percnt;", '%'),
        ("Tab;", '\t'),
        ("NewLine;", '\n'),
    ];
    let mut parts = text.split('&');
    let mut plain = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let numbered = || {
            let number = part.strip_prefix('#')?;
            let (digits, radix) =
                number.strip_prefix(['x', 'X']).map_or((number, 10), |hex| (hex, 16));
            let rest = digits.trim_start_matches(|c: char| c.is_digit(radix));
            let code = u32::from_str_radix(&digits[..digits.len() - rest.len()], radix).ok()?;
            Some((char::from_u32(code)?, rest.strip_prefix(';').unwrap_or(rest)))
        };
        let named =
            NAMED.iter().find_map(|(name, character)| Some((*character, part.strip_prefix(name)?)));
        let (character, rest) = named.or_else(numbered).unwrap_or(('&', part));
        plain.push(character);
        plain.push_str(rest);
    }
    plain
}

/// A relative destination leads to this host.
const PAGE_HOST: &str = "page.invalid";
