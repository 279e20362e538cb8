//! The certificates of the ports that speak TLS, and whom the guard trusts.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use guard_engine::{Policy, TlsFiles};
use guard_verdict::tls_provider;
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::{
    ClientConfig, ClientConnection, Connection, DigitallySignedStruct, RootCertStore, ServerConfig,
    ServerConnection, SignatureScheme,
};

use super::Upstream;
use super::tls::{Offer, Tls};

/// The TLS configuration of each server's port.
#[derive(Clone, Default)]
pub(crate) struct Certificates {
    ports: HashMap<u16, Arc<Configs>>,
    remote: Option<Remote>,
}

/// A proxy's `https://` server, which is known by its name.
#[derive(Clone)]
struct Remote {
    port: u16,
    name: ServerName<'static>,
    verifier: Arc<dyn ServerCertVerifier>,
}

pub(super) struct Configs {
    /// The second offers HTTP/2 too. There is none if clients speak plain text.
    downstream: Option<[Arc<ServerConfig>; 2]>,
    /// There is one for each [`Offer`].
    upstream: [Arc<ClientConfig>; 3],
    /// Without one, the server is asked for the name that the client has asked for.
    name: Option<ServerName<'static>>,
    /// Every certificate that the port has had, since the server may not have reloaded yet.
    known: Vec<CertificateDer<'static>>,
}

/// Takes any certificate, or only these.
#[derive(Debug)]
struct Trust(Option<Vec<CertificateDer<'static>>>, WebPkiSupportedAlgorithms);

impl Certificates {
    /// Trusts an `https://` server if the system's roots vouch for it, or else the CA in this PEM.
    pub(crate) fn for_upstream(upstream: &Upstream, ca: Option<&str>) -> Result<Self> {
        if upstream.authority.is_none() {
            ensure!(ca.is_none(), "--upstream-ca needs an --upstream that starts with https://");
            return Ok(Self::default());
        }
        let roots = trusted_roots(ca).context("--upstream-ca")?;
        let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), tls_provider())
            .build()
            .context("the system has no root certificates; install them, or pass --upstream-ca")?;
        let name = upstream.host.clone().try_into().context("the host is no valid name")?;
        Ok(Self { remote: Some(Remote { port: upstream.port, name, verifier }), ..Self::default() })
    }

    /// A server that `is_local` is known by its socket, whatever its certificate.
    pub(crate) fn renewed(&self, policy: &Policy, is_local: bool) -> Result<Self> {
        let remote = self.remote.as_ref();
        let mut wanted = HashMap::<_, _>::from_iter(remote.map(|remote| (remote.port, None)));
        wanted.extend(policy.service().tls().map(|(port, files)| (port, Some(files))));
        let mut ports = HashMap::new();
        for (port, files) in wanted {
            let known = self.ports.get(&port).map(|it| it.known.clone()).unwrap_or_default();
            let configs = Configs::new(files, remote, known, is_local);
            ports.insert(port, configs.with_context(|| format!("the tls of port {port}"))?.into());
        }
        Ok(Self { ports, remote: self.remote.clone() })
    }

    /// Whether the clients of this port speak TLS.
    pub(crate) fn has(&self, port: u16) -> bool {
        self.ports.get(&port).is_some_and(|configs| configs.ends_tls())
    }

    pub(super) fn accept(&self, port: u16) -> Option<Box<Tls>> {
        self.ports.get(&port).cloned().map(Tls::new)
    }
}

impl Configs {
    fn new(
        files: Option<&TlsFiles>,
        remote: Option<&Remote>,
        mut known: Vec<CertificateDer<'static>>,
        is_local: bool,
    ) -> Result<Self> {
        if let Some(files) = files {
            let own = chain(&files.identity.0)?.swap_remove(0);
            known.retain(|earlier| *earlier != own);
            known.push(own);
        }
        let algorithms = tls_provider().signature_verification_algorithms;
        let verifier = match remote {
            Some(remote) => remote.verifier.clone(),
            None => Arc::new(Trust((!is_local).then(|| known.clone()), algorithms)),
        };
        let upstream = ClientConfig::builder_with_provider(tls_provider())
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(verifier);
        let downstream = files.map(server_config).transpose()?;
        // The guard shows a certificate only if its clients must, or it would vouch for strangers.
        let upstream = match files.filter(|files| files.client_ca.is_some()) {
            Some(TlsFiles { client_identity: (certificate, secret), .. }) => {
                upstream.with_client_auth_cert(chain(certificate)?, key(secret)?)?
            }
            None => upstream.with_no_client_auth(),
        };
        let offering = |config: &ServerConfig, offer: Offer| {
            let mut config = config.clone();
            config.alpn_protocols = [offer.protocols(), vec![b"http/1.0".to_vec()]].concat();
            Arc::new(config)
        };
        Ok(Self {
            downstream: downstream
                .map(|config| [Offer::Http1, Offer::Both].map(|offer| offering(&config, offer))),
            upstream: Offer::ALL.map(|offer| {
                let mut config = upstream.clone();
                config.alpn_protocols = offer.protocols();
                Arc::new(config)
            }),
            name: remote.map(|remote| remote.name.clone()),
            known,
        })
    }

    pub(super) fn ends_tls(&self) -> bool {
        self.downstream.is_some()
    }

    pub(super) fn accept(&self, has_http2: bool) -> Option<Connection> {
        let config = self.downstream.as_ref()?[usize::from(has_http2)].clone();
        Some(unlimited(ServerConnection::new(config).ok()?))
    }

    /// `asked` is the name that the client has asked for.
    pub(super) fn connect(&self, offer: Offer, asked: Option<&str>) -> Option<Connection> {
        let asked = || ServerName::try_from(asked.unwrap_or("localhost").to_owned()).ok();
        let name = self.name.clone().or_else(asked)?;
        Some(unlimited(ClientConnection::new(self.upstream[offer as usize].clone(), name).ok()?))
    }
}

fn server_config(files: &TlsFiles) -> Result<ServerConfig> {
    let verifier = match &files.client_ca {
        Some(pem) => {
            WebPkiClientVerifier::builder_with_provider(roots(pem)?.into(), tls_provider())
                .build()?
        }
        None => WebPkiClientVerifier::no_client_auth(),
    };
    ServerConfig::builder_with_provider(tls_provider())
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(verifier)
        .with_single_cert(chain(&files.identity.0)?, key(&files.identity.1)?)
        .context("the key does not belong to the certificate")
}

/// The session bounds what it hands out, so the connection takes all of that.
fn unlimited(connection: impl Into<Connection>) -> Connection {
    let mut connection = connection.into();
    connection.set_buffer_limit(None);
    connection
}

fn key(pem: &str) -> Result<PrivateKeyDer<'static>> {
    PrivateKeyDer::from_pem_slice(pem.as_bytes())
        .ok()
        .context("a key file has no unencrypted key in PEM")
}

fn chain(pem: &str) -> Result<Vec<CertificateDer<'static>>> {
    let chain: Vec<_> = CertificateDer::pem_slice_iter(pem.as_bytes())
        .collect::<Result<_, _>>()
        .unwrap_or_default();
    ensure!(!chain.is_empty(), "a certificate file has no certificate in PEM");
    Ok(chain)
}

/// Gives the CAs in this PEM or, without one, the system's.
pub(crate) fn trusted_roots(ca: Option<&str>) -> Result<RootCertStore> {
    let Some(pem) = ca else {
        let mut system = RootCertStore::empty();
        system.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        return Ok(system);
    };
    roots(pem)
}

fn roots(pem: &str) -> Result<RootCertStore> {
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
