//! The certificates of the ports that speak TLS, and whom the guard trusts.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use guard_engine::{Policy, TlsFiles};
use guard_verdict::tls_provider;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, ServerConfig, SignatureScheme};

use super::tls::Tls;

/// The TLS configuration of each server's port.
#[derive(Clone, Default)]
pub(crate) struct Certificates(HashMap<u16, Configs>);

#[derive(Clone)]
struct Configs {
    downstream: Arc<ServerConfig>,
    upstream: Arc<ClientConfig>,
    /// Every certificate that the port has had, since the server may not have reloaded yet.
    known: Vec<CertificateDer<'static>>,
}

/// Takes any certificate, or only these.
#[derive(Debug)]
struct Trust(Option<Vec<CertificateDer<'static>>>, WebPkiSupportedAlgorithms);

impl Certificates {
    /// A server that `is_local` is known by its socket, whatever its certificate.
    pub(crate) fn renewed(&self, policy: &Policy, is_local: bool) -> Result<Self> {
        let mut all = HashMap::new();
        for (port, files) in policy.service().tls() {
            let known = self.0.get(&port).map(|configs| configs.known.clone()).unwrap_or_default();
            all.insert(
                port,
                Configs::new(files, known, is_local)
                    .with_context(|| format!("the tls of port {port}"))?,
            );
        }
        Ok(Self(all))
    }

    pub(crate) fn has(&self, port: u16) -> bool {
        self.0.contains_key(&port)
    }

    pub(super) fn accept(&self, port: u16) -> Result<Option<Box<Tls>>, rustls::Error> {
        self.0
            .get(&port)
            .map(|configs| Tls::new(configs.downstream.clone(), configs.upstream.clone()))
            .transpose()
    }
}

impl Configs {
    fn new(
        files: &TlsFiles,
        mut known: Vec<CertificateDer<'static>>,
        is_local: bool,
    ) -> Result<Self> {
        let key = |pem: &str| {
            PrivateKeyDer::from_pem_slice(pem.as_bytes())
                .ok()
                .context("a key file has no unencrypted key in PEM")
        };
        let identity = chain(&files.identity.0)?;
        let algorithms = tls_provider().signature_verification_algorithms;
        known.retain(|earlier| *earlier != identity[0]);
        known.push(identity[0].clone());
        let verifier = match &files.client_ca {
            Some(pem) => {
                WebPkiClientVerifier::builder_with_provider(roots(pem)?.into(), tls_provider())
                    .build()?
            }
            None => WebPkiClientVerifier::no_client_auth(),
        };
        let downstream = ServerConfig::builder_with_provider(tls_provider())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier)
            .with_single_cert(identity, key(&files.identity.1)?);
        let mut downstream = downstream.context("the key does not belong to the certificate")?;
        let trust = Arc::new(Trust((!is_local).then(|| known.clone()), algorithms));
        let upstream = ClientConfig::builder_with_provider(tls_provider())
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(trust);
        // The guard shows a certificate only if its clients must, or it would vouch for strangers.
        let mut upstream = match files.client_ca {
            Some(_) => upstream.with_client_auth_cert(
                chain(&files.client_identity.0)?,
                key(&files.client_identity.1)?,
            )?,
            None => upstream.with_no_client_auth(),
        };
        downstream.alpn_protocols = vec![b"http/1.1".to_vec(), b"http/1.0".to_vec()];
        upstream.alpn_protocols = downstream.alpn_protocols[..1].to_vec();
        Ok(Self { downstream: downstream.into(), upstream: upstream.into(), known })
    }
}

fn chain(pem: &str) -> Result<Vec<CertificateDer<'static>>> {
    let chain: Vec<_> = CertificateDer::pem_slice_iter(pem.as_bytes())
        .collect::<Result<_, _>>()
        .unwrap_or_default();
    ensure!(!chain.is_empty(), "a certificate file has no certificate in PEM");
    Ok(chain)
}

pub(crate) fn roots(pem: &str) -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    for certificate in chain(pem)? {
        roots.add(certificate)?;
    }
    Ok(roots)
}

impl ServerCertVerifier for Trust {
    fn verify_server_cert(
        &self,
        shown: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if self.0.as_ref().is_none_or(|known| known.contains(shown)) {
            Ok(ServerCertVerified::assertion())
        } else {
            Err(rustls::Error::General("its certificate is not the policy's".into()))
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        shown: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, shown, signed, &self.1)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        shown: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, shown, signed, &self.1)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.1.supported_schemes()
    }
}
