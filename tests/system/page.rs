//! Who gets the dispatcher's page. A browser reads it in `tests/outside`.

use std::io::{Read, Write};
use std::net::TcpStream;

use crate::support::{Cluster, Scratch};

/// Its address and its token.
fn door(cluster: &Cluster) -> (String, String) {
    let url = cluster.run("page").output();
    let (address, token) = url.trim().trim_start_matches("http://").split_once("/?token=").unwrap();
    (address.into(), token.into())
}

fn ask(address: &str, request: &str, headers: &str) -> (u16, String) {
    let (mut link, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
    link.write_all(format!("{request} HTTP/1.1\r\n{headers}\r\n\r\n").as_bytes()).unwrap();
    link.read_to_string(&mut answer).unwrap();
    (answer[9..12].parse().unwrap(), answer)
}

#[test]
fn on_loopback_its_own_user_needs_no_token_and_can_change_nothing() {
    let scratch = Scratch::new();
    let cluster = Cluster::start(&scratch, "--executors 1");
    cluster.submit("echo <i>result", &[]).output();
    let (address, token) = door(&cluster);
    assert!(address.starts_with("127.0.0.1:"));
    let _silent = Vec::from_iter((0..50).map(|_| TcpStream::connect(&address).unwrap()));
    assert!(
        ask(&address, "GET /jobs/1", "Host: localhost:1").1.contains("<pre>&lt;i&gt;result</pre>")
    );
    for (request, host, status) in [
        ("GET /", "site.example", 401),
        (&format!("GET /?token={token}"), "site.example", 200),
        ("POST /jobs/1", &address[..], 405),
        ("POST /nowhere", "site.example", 401),
        ("POST /nowhere", &address, 405),
        ("HEAD /style.css", &address, 200),
        ("GET /jobs/%ff", &address, 404),
        ("GET /jobs/2", &address, 404),
        ("GET /../page.json", &address, 404),
        ("GET /jobs/1?from=18446744073709551615", &address, 200),
        ("GET /?queue=-1&ended=999", &address, 200),
    ] {
        assert_eq!(ask(&address, request, &format!("Host: {host}")).0, status, "{request}");
    }
    let cookie = format!("cmde-{}={token}", address.split_once(':').unwrap().1);
    let (_, answer) = ask(&address, &format!("GET /?token={token}"), "Host: site.example");
    assert!(answer.contains(&format!("set-cookie: {cookie}; HttpOnly; SameSite=Lax; Path=/\r\n")));
    for (shown, status) in [(format!("a=b; {cookie}"), 200), (format!("cmde-1={token}"), 401)] {
        let headers = format!("Host: site.example\r\nCookie: {shown}");
        assert_eq!(ask(&address, "GET /", &headers).0, status, "{shown}");
    }
    cluster.run("local stop cluster").output();
    cluster.run("local start cluster").output();
    assert_eq!(door(&cluster).1, token);
    assert!(!scratch.read("cluster/log").contains(&token));
    cluster.run("local stop cluster").output();
    cluster.run("local start cluster --page off").output();
    cluster.run("page").assert_failed(2, "serves no page");
}

#[test]
fn another_user_of_the_host_needs_the_token() {
    let scratch = Scratch::new().for_ordinary_user();
    let cluster = Cluster::start(&scratch, "--executors 0");
    let (address, token) = door(&cluster);
    let status =
        |header: &str| ask(&address, "GET /metrics", &format!("Host: {address}{header}")).0;
    // Only root's tests can be another user than their clusters.
    let bare = if nix::unistd::geteuid().is_root() { 401 } else { 200 };
    assert_eq!([status(""), status("\r\nAuthorization: Bearer wrong")], [bare; 2]);
    assert_eq!(status(&format!("\r\nAuthorization: Bearer {token}")), 200);
}
