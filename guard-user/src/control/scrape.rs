//! Answers Prometheus.

use std::collections::VecDeque;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::header::CONTENT_TYPE;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::server::ControlService;

pub(super) async fn serve(listener: TcpListener, service: ControlService) {
    let mut connections = VecDeque::<JoinHandle<()>>::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        connections.retain(|task| !task.is_finished());
        // The oldest makes room, so that idle connections cannot keep a scrape out.
        if connections.len() >= MAX_CONNECTIONS
            && let Some(oldest) = connections.pop_front()
        {
            oldest.abort();
            let _is_closed = oldest.await;
        }
        connections.push_back(tokio::spawn(serve_connection(stream, service.clone())));
    }
}

async fn serve_connection(stream: TcpStream, service: ControlService) {
    let connection = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .max_buf_size(MAX_HEAD_BYTES)
        .serve_connection(
            TokioIo::new(stream),
            service_fn(|request| answer(request, service.clone())),
        );
    let _client_has_failed = timeout(CONNECTION_TIMEOUT, connection).await;
}

async fn answer(
    request: Request<Incoming>,
    service: ControlService,
) -> hyper::http::Result<Response<String>> {
    let respond = |status, content_type, body| {
        Response::builder().status(status).header(CONTENT_TYPE, content_type).body(body)
    };
    if request.method() != Method::GET || request.uri().path() != "/metrics" {
        return respond(StatusCode::NOT_FOUND, TEXT, "The metrics are at /metrics.\n".to_owned());
    }
    match service.call_in_sync(|daemon| daemon.render_metrics()).await {
        Ok(metrics) => respond(StatusCode::OK, OPEN_METRICS, metrics),
        Err(error) => respond(StatusCode::SERVICE_UNAVAILABLE, TEXT, format!("{error}\n")),
    }
}

/// Half of the descriptors that clients cannot take.
const MAX_CONNECTIONS: usize = 16;
const MAX_HEAD_BYTES: usize = 16 * 1024;
/// As long as Prometheus waits by default.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const TEXT: &str = "text/plain";
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
