//! The `[flows.session]` table, and the JWTs that it accepts.

use std::time::{Duration, SystemTime};

use jsonwebtoken::errors::{Error, ErrorKind};
use jsonwebtoken::jwk::{Jwk, PublicKeyUse};
use jsonwebtoken::{Algorithm, AlgorithmFamily, DecodingKey, Validation};
use serde::Deserialize;
use serde_json::Value;
use toml::Spanned;

use super::{ReadFile, SpannedError, read_text};

pub(crate) struct Verifier {
    pub(crate) header: String,
    /// Each key comes with its `kid`.
    keys: Vec<(Option<String>, DecodingKey)>,
    validation: Validation,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct SessionTable {
    header: Option<String>,
    algorithm: Algorithm,
    issuer: String,
    audience: String,
    key_file: Option<Spanned<String>>,
    jwks_file: Option<Spanned<String>>,
}

impl Verifier {
    pub(super) fn new(
        table: &Spanned<SessionTable>,
        read: ReadFile<'_>,
    ) -> Result<Self, SpannedError> {
        let span = table.span();
        let table = table.get_ref();
        let (path, keys) = match (&table.key_file, &table.jwks_file) {
            (Some(path), None) => (
                path,
                single_key(&read_text(path, read)?, table.algorithm).map(|key| vec![(None, key)]),
            ),
            (None, Some(path)) => (path, key_set(&read_text(path, read)?, table.algorithm)),
            _ => {
                return Err(SpannedError::new(
                    span,
                    "[flows.session] needs either key_file or jwks_file",
                ));
            }
        };
        let mut validation = Validation::new(table.algorithm);
        validation.set_issuer(&[&table.issuer]);
        validation.set_audience(&[&table.audience]);
        validation.set_required_spec_claims(&["exp", "iss", "aud"]);
        // The library would read the clock.
        validation.validate_exp = false;
        Ok(Self {
            header: table.header.as_deref().unwrap_or("x-session-token").trim().to_lowercase(),
            keys: keys.map_err(|cause| {
                SpannedError::new(path.span(), format!("{}: {cause}", path.get_ref()))
            })?,
            validation,
        })
    }

    /// The claims of a valid token, and how much longer it is valid. An error names the part that
    /// is wrong, and quotes nothing.
    pub(crate) fn verify(
        &self,
        header: &[u8],
        time: SystemTime,
    ) -> Result<(Value, Duration), &'static str> {
        let token = header.trim_ascii().rsplit(u8::is_ascii_whitespace).next().unwrap_or_default();
        let wanted = jsonwebtoken::decode_header(token).map_err(|_| "format")?.kid;
        let keys =
            self.keys.iter().filter(|(id, _)| id.is_none() || wanted.is_none() || *id == wanted);
        let mut decoded = Err("kid");
        for (_, key) in keys {
            let attempt = jsonwebtoken::decode::<Value>(token, key, &self.validation).map_err(flaw);
            // The key that has signed it knows best what is wrong.
            if attempt.is_ok() || matches!(decoded, Err("kid" | "signature")) {
                decoded = attempt;
            }
            if decoded.is_ok() {
                break;
            }
        }
        let claims = decoded?.claims;
        let now = time.duration_since(SystemTime::UNIX_EPOCH).map_err(|_| "clock")?.as_secs_f64();
        let begins = claims.get("nbf").map_or(Some(0.0), Value::as_f64);
        begins.filter(|&begins| begins <= now + SKEW).ok_or("nbf")?;
        let ends = claims["exp"].as_f64().filter(|&ends| ends > now).ok_or("exp")?;
        Ok((claims, Duration::from_secs_f64((ends - now).min(MAX_LENGTH))))
    }
}

fn flaw(error: Error) -> &'static str {
    match error.kind() {
        ErrorKind::InvalidAlgorithm => "alg",
        ErrorKind::InvalidIssuer => "iss",
        ErrorKind::InvalidAudience => "aud",
        ErrorKind::MissingRequiredClaim(name) | ErrorKind::InvalidClaimFormat(name) => {
            ["iss", "aud", "exp", "nbf"].into_iter().find(|own| own == name).unwrap_or("format")
        }
        ErrorKind::InvalidToken | ErrorKind::Base64(_) | ErrorKind::Json(_) => "format",
        _ => "signature",
    }
}

fn single_key(text: &str, algorithm: Algorithm) -> Result<DecodingKey, String> {
    let text = text.trim();
    let key = match algorithm.family() {
        // Anyone who knows a public key could sign with it as a secret.
        AlgorithmFamily::Hmac if text.contains("-----BEGIN") => {
            return Err(format!("{algorithm:?} takes a secret, and this is PEM"));
        }
        AlgorithmFamily::Hmac if text.len() < 32 => {
            return Err("a secret needs at least 32 bytes".into());
        }
        AlgorithmFamily::Hmac => DecodingKey::from_secret(text.as_bytes()),
        _ if text.contains("PRIVATE KEY") => {
            return Err("this is a private key; give the public one".into());
        }
        AlgorithmFamily::Rsa => DecodingKey::from_rsa_pem(text.as_bytes()),
        AlgorithmFamily::Ec => DecodingKey::from_ec_pem(text.as_bytes()),
        _ => DecodingKey::from_ed_pem(text.as_bytes()),
    };
    key.map_err(|_| format!("this is no public key in PEM for {algorithm:?}"))
}

/// A set may also hold keys of other kinds, and for encryption.
fn key_set(text: &str, algorithm: Algorithm) -> Result<Vec<(Option<String>, DecodingKey)>, String> {
    let mut set: Value = serde_json::from_str(text).map_err(|error| error.to_string())?;
    let key = |json: &mut Value| {
        let jwk: Jwk = serde_json::from_value(json.take()).ok()?;
        let key =
            DecodingKey::from_jwk(&jwk).ok().filter(|key| key.family() == algorithm.family())?;
        (jwk.common.public_key_use != Some(PublicKeyUse::Encryption))
            .then_some((jwk.common.key_id, key))
    };
    let keys: Vec<_> = set
        .get_mut("keys")
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten()
        .filter_map(key)
        .collect();
    if keys.is_empty() { Err(format!("it has no signing key for {algorithm:?}")) } else { Ok(keys) }
}

/// In seconds: how far the issuer's clock may be ahead, and ten years.
const SKEW: f64 = 60.0;
const MAX_LENGTH: f64 = 3.2e8;
