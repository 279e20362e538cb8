//! Framing and syntax. Nothing here knows of rules or of what a field means.

pub(crate) mod body;
pub(crate) mod buffer;
pub(crate) mod compress;
pub(crate) mod edits;
pub(crate) mod escape;
pub(crate) mod frames;
pub(crate) mod http;
pub(crate) mod json;
pub(crate) mod multipart;
pub(crate) mod sse;
pub(crate) mod strict;
pub(crate) mod value;
pub(crate) mod websocket;
