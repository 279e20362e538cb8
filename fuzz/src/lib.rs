//! What each fuzz target asserts. A target's first byte says how its input is cut.

mod colang;
mod framing;
mod http2;
mod json;
mod ring;
mod session;
// The engine keeps this module private, so it is compiled here again.
#[allow(dead_code, reason = "the targets read, and do not write")]
#[path = "../../guard-engine/src/wire/mod.rs"]
mod wire;

pub use self::colang::colang;
pub use self::framing::{http, ndjson, sse, websocket};
pub use self::http2::{grpc, http2};
pub use self::json::json;
pub use self::ring::ring;
pub use self::session::session;

/// Splits a target's data into the size of the pieces and the input.
fn cut(data: &[u8]) -> (usize, &[u8]) {
    data.split_first().map_or((1, data), |(&step, rest)| (usize::from(step % 64) + 1, rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    type Target = fn(&[u8]);

    #[test]
    fn each_target_passes_its_seeds_and_their_neighbours() {
        let targets: [(&str, Target); 10] = [
            ("colang", colang),
            ("grpc", grpc),
            ("http", http),
            ("http2", http2),
            ("json", json),
            ("ndjson", ndjson),
            ("ring", ring),
            ("session", session),
            ("sse", sse),
            ("websocket", websocket),
        ];
        let mut rng = fastrand::Rng::with_seed(1);
        for (name, target) in targets {
            for file in std::fs::read_dir(format!("seeds/{name}")).unwrap() {
                let seed = std::fs::read(file.unwrap().path()).unwrap();
                target(&seed);
                for _ in 0..100 {
                    let mut neighbour = seed.clone();
                    neighbour[rng.usize(..seed.len())] = seed[rng.usize(..seed.len())];
                    target(&neighbour);
                }
            }
        }
    }
}
