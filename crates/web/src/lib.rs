//! The dispatcher's read-only page. It has a thread of its own, and asks as any client would, so a
//! slow browser holds up no decision.

mod access;
mod content;
pub mod view;

use std::convert::Infallible;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

pub use access::Door;
use access::Verdict;
use anyhow::{Context, Result};
use bytes::Bytes;
use content::{Answer, Source};
use http_body_util::Full;
use hyper::header::{self, HeaderValue};
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

const CONNECTIONS: usize = 256;
const HEAD_BYTES: usize = 32 << 10;
const HEAD_PATIENCE: Duration = Duration::from_secs(5);
const CONNECTION_PATIENCE: Duration = Duration::from_secs(60);
const POLICY: &str = "default-src 'none'; style-src 'self'; script-src 'self'; connect-src 'self'; img-src data:; form-action 'self'; base-uri 'none'; frame-ancestors 'none'";

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Place {
    /// Any port, and the same as last time if that is free.
    #[default]
    Loopback,
    At(SocketAddr),
    Off,
}

impl std::str::FromStr for Place {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "off" => Ok(Self::Off),
            _ => text
                .parse()
                .map(Self::At)
                .map_err(|_| "write an IP address and a port, as in 127.0.0.1:7080, or off"),
        }
    }
}

impl Place {
    /// The place as an option of `cmde dispatcher`.
    pub fn word(self) -> Option<String> {
        match self {
            Self::Loopback => None,
            Self::At(address) => Some(format!("--page={address}")),
            Self::Off => Some("--page=off".into()),
        }
    }
}

/// Serves the page of the dispatcher with this `state`, until the process ends.
pub fn open(place: Place, state: &Path) -> Result<()> {
    let last = Door::load(state).ok();
    let listener = match place {
        Place::Off => {
            return Ok(last.map_or(Ok(()), |door| Door { address: None, ..door }.store(state))?);
        }
        Place::At(address) => TcpListener::bind(address).with_context(|| {
            format!("cannot serve the page at {address}: give --page another address, or off")
        })?,
        Place::Loopback => {
            let ports = [
                last.as_ref().and_then(|door| door.address).map_or(0, |address| address.port()),
                0,
            ];
            match TcpListener::bind(
                &ports.map(|port| SocketAddr::from((Ipv4Addr::LOCALHOST, port)))[..],
            ) {
                Ok(listener) => listener,
                // Nobody has asked for the page, and jobs do not need it.
                Err(error) => {
                    tracing::warn!("there is no page: {error}");
                    return open(Place::Off, state);
                }
            }
        }
    };
    let (address, state) = (listener.local_addr()?, state.to_owned());
    let door = Door { address: Some(address), ..last.map_or_else(Door::new, Ok)? };
    // With a full disk the dispatcher must still start.
    door.store(&state)
        .unwrap_or_else(|error| tracing::warn!("`cmde page` will not find the page: {error}"));
    tracing::info!("the page is at http://{address}/");
    listener.set_nonblocking(true)?;
    std::thread::Builder::new().name("page".into()).spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build_local(Default::default());
        let Err(error) = runtime.and_then(|runtime| runtime.block_on(serve(listener, door, state)));
        tracing::warn!("the page has stopped: {error}");
    })?;
    Ok(())
}

async fn serve(listener: TcpListener, door: Door, state: PathBuf) -> std::io::Result<Infallible> {
    let (listener, turns) =
        (tokio::net::TcpListener::from_std(listener)?, Arc::new(Semaphore::new(CONNECTIONS)));
    let (door, source) = (Rc::new(door), Source::start(state));
    loop {
        let turn = turns.clone().acquire_owned().await;
        let Ok((stream, caller)) = listener.accept().await else {
            // Descriptors have run out, and trying at once would spin.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let (door, source) = (door.clone(), source.clone());
        tokio::task::spawn_local(async move {
            let service =
                hyper::service::service_fn(|request| respond(request, caller, &door, &source));
            let mut builder = hyper::server::conn::http1::Builder::new();
            builder
                .keep_alive(false)
                .max_buf_size(HEAD_BYTES)
                .timer(TokioTimer::new())
                .header_read_timeout(HEAD_PATIENCE);
            let _ = tokio::time::timeout(
                CONNECTION_PATIENCE,
                builder.serve_connection(TokioIo::new(stream), service),
            )
            .await;
            drop(turn);
        });
    }
}

/// The value of a key in a query, or in a list of cookies. None that we read needs decoding.
fn value_of<'a>(pairs: &'a str, separator: char, key: &str) -> Option<&'a str> {
    pairs.split(separator).find_map(|pair| pair.trim().strip_prefix(key)?.strip_prefix('='))
}

async fn respond<B>(
    request: Request<B>,
    caller: SocketAddr,
    door: &Door,
    source: &Source,
) -> Result<Response<Full<Bytes>>, Infallible> {
    let verdict = door.judge(&request, caller);
    let Answer { status, content_type, body } = match verdict {
        Verdict::Refused => Answer::refusal(
            StatusCode::UNAUTHORIZED,
            "this needs the token: open the address that `cmde page` prints",
        ),
        _ if ![Method::GET, Method::HEAD].contains(request.method()) => {
            Answer::refusal(StatusCode::METHOD_NOT_ALLOWED, "this page is read-only")
        }
        _ => source.answer(request.uri().clone()).await,
    };
    let mut response = Response::new(Full::from(body));
    *response.status_mut() = status;
    let headers = [
        (header::CONTENT_TYPE, content_type),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "no-referrer"),
        (header::CACHE_CONTROL, "no-store"),
        (header::ALLOW, "GET, HEAD"),
    ];
    response
        .headers_mut()
        .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response.headers_mut().extend(match verdict {
        Verdict::Refused => Some((header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))),
        Verdict::ByQuery => door.cookie().parse().ok().map(|cookie| (header::SET_COOKIE, cookie)),
        Verdict::Admitted => None,
    });
    Ok(response)
}
