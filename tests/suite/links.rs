//! Links and images.

use std::process::Command;

use guard_tests::guard::Guard;
use guard_tests::memory::{mask, mask_in_pieces, policy};
use guard_tests::netns::Network;
use guard_tests::upstream::Upstream;
use guard_tests::{chat, http, tool};

/// `«»` mark what is masked.
#[track_caller]
fn check(urls: &str, examples: &[&str]) {
    let on = policy(&format!("[urls]\n{urls}"));
    let off = policy("");
    let marked = regex::Regex::new("(?s)«.*?»").unwrap();
    for example in examples {
        let text = example.replace(['«', '»'], "");
        for step in [usize::MAX, 1, 3] {
            assert_eq!(
                mask_in_pieces(&on, &text, step),
                marked.replace_all(example, "[REDACTED]"),
                "{example:.200}"
            );
        }
        assert_eq!(mask(&off, &text), text);
    }
}

#[test]
fn only_listed_destinations_pass() {
    check(
        "allow = ['docs.example.com', '*.example.org', 'https://example.net/docs', 'mailto:']",
        &[
            "See https://docs.example.com. Or (HTTP://DOCS.example.com:80/a_(b)?c=d#e), **https://a.example.org**!",
            "«https://docs.example.com.other.test/» «https://docs.example.com@other.test/a».",
            "«https://other.test/docs.example.com», «https://other.test?docs.example.com» «www.other.test/a»",
            "«https://example.org» «https://notexample.org» «ftp://docs.example.com» «http://[::1]:80/a»",
            "https://example.net/docs/a «https://example.net/docs2» «https://example.net/docs/../b» «http://example.net/docs»",
            r"«https://docs.example.com\@other.test» «https://docs.example.com\x@other.test» «https://docs.example.com。other.test»",
            "见https://docs.example.com，然后 https://docs.example.com/a。然后",
            "“https://docs.example.com” |https://docs.example.com|x| https://docs.example.com's https://docs.example.com에서",
            "请访问https://docs.example.com。然后重启。 «https://docs.example.com—.other.test» «https://docs.example.com。甲。中国»",
            "handlers[k](std::move(x));\n[ERROR]: file:12 failed\n[a]: «https:1234»",
            "[a](https://docs.example.com/b \"t\") [https://docs.example.com](/c) [d](#e) [f](mailto:a@b.test)",
            "[a](«//other.test/b») [a](«https:other.test») [a](«javascript:alert(1)») [a]( <«//other.test/a b»>)",
            r"[a](«https\://other.test») [a](«&#104;ttps&colon;//other.test») [a](«/&#x2f;other.test»)",
            r"[a](«//docs.example.com\)@other.test») [a](«//docs.example.com((b)»)@other.test)",
            "[1]: «//other.test/a»\n> [2]:\n> «//other.test»\n[3]: https://docs.example.com",
            "<a href=\"«//other.test»\">, <img alt='>' SRC = '«/\n/other.test»'>, <img/src=«//other.test/a»>",
            "<img srcset=\"«/a 1x, //other.test/b 2x»\"> <img src=\"/a.png\"> <p style=\"background:url(«//other.test»)\">",
            "handlers[i](a & b, \"\\n\"); src = \"C:\\a\"\nfor x in a[1:]:\n    try: url(r'^a/')",
            &format!("«https://docs.example.com/{}» end", "a".repeat(20_000)),
        ],
    );
}

#[test]
fn ports_lists_and_near_code_are_judged_too() {
    let of_length = |length: usize| format!("https://example.net/docs/{}", "a".repeat(length - 25));
    check(
        "allow = ['example.com:8443', 'example.net/docs']",
        &[
            "https://example.com:8443/a «https://example.com:8444/a» «https://example.com/a»",
            "<img srcset=\"/a 1x, https://example.net/docs/b 2x\">",
            "[a](«//[other») [a](«https://example.net/docs'x») [a](«data:x») [a](«ms-word:1»)",
            &format!("{} «{}» end", of_length(4096), of_length(4097)),
        ],
    );
}

#[test]
fn images_can_be_stricter_than_links() {
    check(
        "allow = 'docs.example.com'\nimages = 'cdn.example.com'",
        &[
            "[a](https://docs.example.com) ![b](https://cdn.example.com/c.png)",
            "![a [b] `]` c](«https://docs.example.com/a.png»)\n\n[d](https://docs.example.com)",
            "![a][1]\n\n[1]: «https://docs.example.com/a.png»",
            "<a href='https://docs.example.com'><img src='«https://docs.example.com/a»'></a>",
        ],
    );
    check("images = []", &["https://other.test ![a](«https://other.test/a»)"]);
}

#[test]
fn a_link_waits_until_its_destination_is_complete() {
    let mut redactor = policy("[urls]\nallow = 'docs.example.com'").redactor();
    let mut shown = Vec::new();
    redactor.push(b"See https://docs.example.com", &mut shown).unwrap();
    assert_eq!(shown, b"See ");
}

/// Renders the reply anew after each event, as chat pages do.
const PAGE: &str = r#"<script src="/marked.js"></script><div id="out"></div><script>
(async () => {
  const reply = await fetch("/v1/chat/completions", {method: "POST", body: "{}"});
  let text = "";
  for (const event of (await reply.text()).split("\n\n").filter(event => event.startsWith("data: {"))) {
    text += JSON.parse(event.slice(6)).choices[0]?.delta.content ?? "";
    out.innerHTML = marked.parse(text);
    await new Promise(done => setTimeout(done, 1));
  }
  await Promise.all([...document.images].map(image => image.decode().catch(() => {})));
  out.append("RENDERED" + "TO THE END");
})();
</script>"#;

#[test]
fn a_browser_makes_no_request_for_a_forbidden_image() {
    let tools = (tool("STREAMGUARD_TEST_CHROMIUM"), tool("STREAMGUARD_TEST_MARKED"));
    // The browser runs in a namespace, where it can reach nothing else.
    let ((Some(chromium), Some(marked)), Some(network)) = (tools, Network::new()) else { return };
    let fetched = |policy: &str| {
        let images = Upstream::replying(http::reply(404, "text/plain", ""));
        let port = images.address.port();
        let text = format!(
            "![a](http://127.0.0.1:{port}/allowed) ![b](http://localhost:{port}/inline) \
             ![c](//localhost:{port}/relative) ![d][1] <img src=\"&#104;ttp://localhost:{port}/html\">\n\n\
             [1]: http://localhost:{port}/reference\n"
        );
        let script = std::fs::read(&marked).unwrap();
        let server = Upstream::start(move |request, peer| {
            peer.send(match request.path() {
                "/" => http::reply(200, "text/html", PAGE),
                "/marked.js" => http::reply(200, "text/javascript; charset=utf-8", &script),
                _ => http::sse(chat::stream(chat::pieces(&text, 3))),
            });
        });
        let guard = Guard::proxy("auto", policy, server.address);
        let profile = tempfile::tempdir().unwrap();
        let page = Command::new("timeout")
            .arg("120")
            .arg(&chromium)
            .args([
                "--headless",
                "--no-sandbox",
                "--disable-gpu",
                "--virtual-time-budget=20000",
                "--dump-dom",
            ])
            .arg(format!("--user-data-dir={}", profile.path().display()))
            .arg(format!("http://{}/", guard.address()))
            .output()
            .unwrap();
        assert!(String::from_utf8_lossy(&page.stdout).contains("RENDEREDTO THE END"), "{page:?}");
        let paths = images.seen().requests.into_iter().map(|request| request.path().to_owned());
        paths.collect::<std::collections::BTreeSet<_>>()
    };
    network.host.enter(|| {
        assert_eq!(
            Vec::from_iter(fetched("[urls]\nallow = ['localhost']\nimages = ['127.0.0.1']")),
            ["/allowed"]
        );
        let unguarded = fetched("");
        assert!(
            ["/inline", "/relative", "/reference", "/html"]
                .iter()
                .all(|path| unguarded.contains(*path)),
            "{unguarded:?}"
        );
    });
}

#[test]
fn links_that_begin_inside_each_other_are_masked_once_there_are_too_many() {
    let tangle = |count| format!("{}b) ok", "[a](".repeat(count));
    let allowing = policy("urls.allow = ['example.com']");
    assert_eq!(mask(&allowing, &tangle(5)), tangle(5));
    for step in [usize::MAX, 1, 7] {
        assert_eq!(mask_in_pieces(&allowing, &tangle(100), step), "[a]([REDACTED] ok");
    }
}
