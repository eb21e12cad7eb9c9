//! The status page, `/metrics` and `/healthz`. All are read-only, and served from memory.

mod metrics;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::{HeaderValue, StatusCode, Uri, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use swath_core::Result;
use swath_core::error::Context;
use swath_core::monitor::Monitor;
use tokio::net::TcpListener;

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; frame-ancestors 'none'";
const FILES: [(&str, &str, &str); 3] = [
    ("/", "text/html; charset=utf-8", include_str!("page.html")),
    ("/page.css", "text/css", include_str!("page.css")),
    ("/page.js", "text/javascript; charset=utf-8", include_str!("page.js")),
];

/// Serves until the process ends, and returns the address that it got.
pub async fn start(address: SocketAddr, monitor: Arc<Monitor>) -> Result<SocketAddr> {
    let listener =
        TcpListener::bind(address).await.context(format_args!("cannot listen on {address}"))?;
    let files = FILES.into_iter().fold(Router::new(), |router, (path, kind, text)| {
        router.route(path, get(async move || ([(header::CONTENT_TYPE, kind)], text)))
    });
    let router = files
        .route("/status.json", get(status))
        .route("/metrics", get(metrics))
        .route("/healthz", get(health))
        .layer(from_fn_with_state(address.ip().is_loopback(), guard))
        .with_state(monitor);
    let bound = listener.local_addr()?;
    tokio::spawn(axum::serve(listener, router).into_future());
    Ok(bound)
}

/// On loopback, another site's name is refused: its page could point that name here, and read this one.
async fn guard(State(is_private): State<bool>, request: Request, next: Next) -> Response {
    let named =
        request.headers().get(header::HOST).and_then(|host| Uri::try_from(host.as_bytes()).ok());
    let is_local =
        |host: &str| host == "localhost" || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
    if is_private && !named.as_ref().and_then(Uri::host).is_none_or(is_local) {
        return (StatusCode::MISDIRECTED_REQUEST, "swath answers here only as localhost\n")
            .into_response();
    }
    let mut response = next.run(request).await;
    let headers = [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    response
        .headers_mut()
        .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

async fn status(State(monitor): State<Arc<Monitor>>) -> impl IntoResponse {
    let mut picture = serde_json::to_value(monitor.picture()).expect("it has string keys");
    // As pairs, since a browser reorders the keys of an object that look like numbers.
    picture["jobs"] = picture["jobs"]
        .as_object()
        .into_iter()
        .flatten()
        .map(|job| serde_json::json!(job))
        .collect();
    ([(header::CONTENT_TYPE, "application/json")], picture.to_string())
}

async fn metrics(State(monitor): State<Arc<Monitor>>) -> impl IntoResponse {
    (
        [(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")],
        metrics::text(&monitor.picture()),
    )
}

async fn health(State(monitor): State<Arc<Monitor>>) -> impl IntoResponse {
    let jobs = monitor.picture().jobs.into_iter();
    let troubles: String =
        jobs.filter_map(|(name, job)| Some(format!("{name}: {}\n", job.trouble?))).collect();
    if troubles.is_empty() {
        (StatusCode::OK, "ok\n".to_owned())
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, troubles)
    }
}
