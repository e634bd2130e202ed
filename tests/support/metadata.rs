//! The metadata services of three clouds, as one mock on loopback.

use std::ffi::OsString;
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};

#[derive(Default)]
struct State {
    has_notice: AtomicBool,
    polls: AtomicU32,
}

pub struct Metadata {
    address: SocketAddr,
    state: Arc<State>,
}

fn answer(request: &str, state: &State) -> (u16, String) {
    let is = |start: &str, header: &str| request.starts_with(start) && request.contains(header);
    let poll = || (state.polls.fetch_add(1, SeqCst), state.has_notice.load(SeqCst)).1;
    if is("put /latest/api/token ", "x-aws-ec2-metadata-token-ttl-seconds: ") {
        (200, "pass".into())
    } else if is("get /latest/meta-data/spot/instance-action ", "x-aws-ec2-metadata-token: pass") {
        if poll() { (200, r#"{"action": "terminate"}"#.into()) } else { (404, String::new()) }
    } else if is("get /computemetadata/v1/instance/preempted ", "metadata-flavor: google") {
        (200, if poll() { "TRUE" } else { "FALSE" }.into())
    } else if is("get /metadata/instance/compute/name?", "metadata: true") {
        (200, "own".into())
    } else if is("get /metadata/scheduledevents?api-version=", "metadata: true") {
        let event = |kind, name| serde_json::json!({"EventType": kind, "Resources": [name]});
        let own = event(if poll() { "Preempt" } else { "Freeze" }, "own");
        (200, serde_json::json!({"Events": [event("Preempt", "other"), own]}).to_string())
    } else {
        (401, String::new())
    }
}

impl Metadata {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let this = Self { address: listener.local_addr().unwrap(), state: Arc::default() };
        let state = this.state.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let request = Vec::from_iter(lines.take_while(|line| !line.is_empty())).join("\n");
                let (status, body) = answer(&request.to_lowercase(), &state);
                let length = body.len();
                let _ = write!(
                    stream,
                    "HTTP/1.1 {status} -\r\nConnection: close\r\nContent-Length: {length}\r\n\r\n{body}"
                );
            }
        });
        this
    }

    pub fn variable(&self) -> (&'static str, OsString) {
        ("CMDE_METADATA_URL", format!("http://{}", self.address).into())
    }

    /// How often it has been asked for a notice, in the right way.
    pub fn polls(&self) -> u32 {
        self.state.polls.load(SeqCst)
    }

    pub fn give_notice(&self) {
        self.state.has_notice.store(true, SeqCst);
    }
}
