//! The dialects, one a file.

use super::Dialect;

/// Declares the modules, and lists the `DIALECT` of each.
macro_rules! dialects {
    ($($name:ident,)*) => {
        $(mod $name;)*
        pub(super) static ALL: &[&Dialect] = &[$(&$name::DIALECT),*];
    };
}

// The first that recognises an event, or serves a route, is taken.
dialects! {
    kserve_grpc,
    openai,
    anthropic,
    cohere,
    realtime,
    responses,
    media,
    transcript,
    ollama,
    ollama_progress,
    llama_cpp,
    tgi,
    sglang,
    vllm_demo,
    triton,
    kserve,
}
