//! Tells from a reply's head what its body may be.

use crate::error::ServerFault;
use crate::gate::Media;
use crate::request::{Carrier, RequestInfo};
use crate::wire::frames::Framing;
use crate::wire::http::Headers;

pub(super) fn of(
    request: &RequestInfo,
    status: u16,
    headers: Headers<'_>,
) -> Result<Media, ServerFault> {
    let content_type = String::from_utf8_lossy(headers.first("content-type").unwrap_or_default())
        .to_ascii_lowercase();
    let is_any = |starts: &[&str]| starts.iter().any(|start| content_type.starts_with(start));
    // Metrics are full of long numbers, and one in ten passes for a card.
    let is_metrics = is_any(&["application/openmetrics-text"])
        || (is_any(&["text/plain"])
            && (content_type.contains("version=")
                || request.path.trim_end_matches('/').ends_with("/metrics")));
    let is_page = is_any(&[
        "text/html",
        "text/css",
        "text/javascript",
        "application/javascript",
        "application/wasm",
        "font/",
    ]);

    let is_grpc = is_any(&["application/grpc"]);
    let media = if is_grpc && request.carrier == Carrier::GrpcCall {
        Media::Opaque
    } else if is_grpc && request.inspected.profile.withholds_replies() {
        // Its framing would part a secret's tokens, so that no pattern would match.
        return Err(ServerFault::UnaskedGrpc);
    } else if is_any(&["text/event-stream"]) {
        Media::Events(Framing::Sse)
    } else if is_any(&["application/x-ndjson", "application/ndjson", "application/jsonl"]) {
        Media::Events(Framing::Lines)
    } else if is_any(&["audio/", "image/", "video/"])
        || (request.method == "GET" && status == 200 && (is_metrics || is_page))
    {
        Media::Opaque
    } else {
        Media::Other
    };
    // Its client would decode it, and no pattern would have matched.
    let is_wide =
        ["utf-16", "utf-32", "utf16", "utf32"].iter().any(|name| content_type.contains(name));
    if is_wide && media != Media::Opaque && request.inspected.profile.withholds_replies() {
        return Err(ServerFault::WideText);
    }
    Ok(media)
}
