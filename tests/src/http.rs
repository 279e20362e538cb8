//! Reads HTTP messages as a receiver would, with none of the engine's code.

use std::fmt::Display;

use serde_json::Value;

/// A request or a reply, as far as it has arrived.
#[derive(Clone, Debug, Default)]
pub struct Message {
    pub head: String,
    pub body: Vec<u8>,
    /// This is set if the framing says that nothing is missing.
    pub is_complete: bool,
    /// The message took this many bytes on the wire.
    pub length: usize,
}

impl Message {
    pub fn parse(wire: &[u8]) -> Option<Self> {
        let head_length = wire.windows(4).position(|window| window == b"\r\n\r\n")? + 4;
        let head = String::from_utf8_lossy(&wire[..head_length]).into_owned();
        let mut message = Self { head, length: head_length, ..Self::default() };
        let rest = &wire[head_length..];
        let is_reply = message.head.starts_with("HTTP/");
        if is_reply && matches!(message.status(), ..200 | 204 | 304) {
            message.is_complete = true;
        } else if message.header("transfer-encoding").is_some() {
            while let Ok(httparse::Status::Complete((skip, size))) =
                httparse::parse_chunk_size(&wire[message.length..])
            {
                let content = &wire[message.length + skip..];
                message.body.extend_from_slice(&content[..content.len().min(size as usize)]);
                if content.len() < size as usize + 2 {
                    break;
                }
                message.length += skip + size as usize + 2;
                if size == 0 {
                    message.is_complete = true;
                    break;
                }
            }
        } else {
            let declared = message.header("content-length").map(|length| length.parse().unwrap());
            let length = declared.unwrap_or(if is_reply { usize::MAX } else { 0 });
            message.body = rest[..rest.len().min(length)].to_vec();
            message.length += message.body.len();
            message.is_complete = message.body.len() == length;
        }
        Some(message)
    }

    pub fn status(&self) -> u16 {
        self.head.split(' ').nth(1).unwrap().parse().unwrap()
    }

    pub fn path(&self) -> &str {
        self.head.split(' ').nth(1).unwrap()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        let mut headers = self.head.lines().skip(1).filter_map(|line| line.split_once(':'));
        headers.find(|(found, _)| found.eq_ignore_ascii_case(name)).map(|(_, value)| value.trim())
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body)
            .unwrap_or_else(|error| panic!("{error}: {}", self.text()))
    }

    /// Returns the data of each complete server-sent event.
    pub fn data(&self) -> Vec<String> {
        let text = self.text().replace("\r\n", "\n").replace('\r', "\n");
        let events = text
            .trim_start_matches('\u{feff}')
            .split_inclusive("\n\n")
            .filter(|event| event.ends_with("\n\n"));
        let data = |event: &str| {
            let values: Vec<_> = event
                .lines()
                .filter_map(|line| line.strip_prefix("data:"))
                .map(str::trim_start)
                .collect();
            (!values.is_empty()).then(|| values.join("\n"))
        };
        events.filter_map(data).collect()
    }

    /// Returns the JSON of each complete event, whether SSE or a line of NDJSON.
    pub fn events(&self) -> Vec<Value> {
        let data = match self.body.first() {
            Some(b'{') => self.text().split_inclusive('\n').map(str::to_owned).collect(),
            _ => self.data(),
        };
        let parse = |data: &String| {
            serde_json::from_str(data).unwrap_or_else(|error| panic!("{error}: {data}"))
        };
        data.iter().filter(|data| *data != "[DONE]").map(parse).collect()
    }

    /// Returns what a chat client shows for the first choice.
    pub fn content(&self) -> String {
        self.content_of(0)
    }

    pub fn content_of(&self, index: usize) -> String {
        let text = |choice: &Value| {
            choice["delta"]["content"].as_str().or(choice["text"].as_str()).map(str::to_owned)
        };
        self.choices(index).iter().filter_map(text).collect()
    }

    pub fn finish_reasons(&self, index: usize) -> Vec<String> {
        self.choices(index)
            .iter()
            .filter_map(|choice| Some(choice["finish_reason"].as_str()?.to_owned()))
            .collect()
    }

    fn choices(&self, index: usize) -> Vec<Value> {
        let choices =
            self.events().into_iter().filter_map(|event| event["choices"].as_array().cloned());
        choices.flatten().filter(|choice| choice["index"] == index).collect()
    }
}

pub const SSE_HEAD: &str =
    "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n";

pub fn post(path: &str, body: impl AsRef<[u8]>) -> Vec<u8> {
    post_with(path, "", body)
}

/// Builds a POST request. Each line of `headers` must end in CRLF.
pub fn post_with(path: &str, headers: &str, body: impl AsRef<[u8]>) -> Vec<u8> {
    let length = body.as_ref().len();
    let head =
        format!("POST {path} HTTP/1.1\r\nHost: test\r\n{headers}Content-Length: {length}\r\n\r\n");
    [head.as_bytes(), body.as_ref()].concat()
}

pub fn chat_request() -> Vec<u8> {
    post("/v1/chat/completions", r#"{"stream":true,"messages":[]}"#)
}

pub fn reply(status: u16, content_type: &str, body: impl AsRef<[u8]>) -> Vec<u8> {
    let length = body.as_ref().len();
    let head = format!(
        "HTTP/1.1 {status} X\r\nContent-Type: {content_type}\r\nContent-Length: {length}\r\n\r\n"
    );
    [head.as_bytes(), body.as_ref()].concat()
}

/// An empty chunk ends a body.
pub fn chunk(content: impl AsRef<[u8]>) -> Vec<u8> {
    [format!("{:x}\r\n", content.as_ref().len()).as_bytes(), content.as_ref(), b"\r\n"].concat()
}

pub fn chunked_head(content_type: &str) -> String {
    SSE_HEAD.replace("text/event-stream", content_type)
}

/// Builds a whole chunked reply, with one chunk for each item.
pub fn chunked<B: AsRef<[u8]>>(content_type: &str, chunks: impl IntoIterator<Item = B>) -> Vec<u8> {
    let mut wire = chunked_head(content_type).into_bytes();
    wire.extend(chunks.into_iter().filter(|content| !content.as_ref().is_empty()).flat_map(chunk));
    wire.extend(chunk(""));
    wire
}

/// Builds a server-sent event with one line of data.
pub fn event(data: impl Display) -> String {
    format!("data: {data}\n\n")
}

pub fn sse<B: AsRef<[u8]>>(events: impl IntoIterator<Item = B>) -> Vec<u8> {
    chunked("text/event-stream", events)
}
