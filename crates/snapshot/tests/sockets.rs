//! Real processes with sockets, dumped, killed and restored.

#[path = "support/scenes.rs"]
mod scenes;
mod support;

use std::io::Read;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::{Duration, Instant};

use cmde_protocol::codec;
use cmde_snapshot::{Confinement, Error, Setting, Whole, criu};
use scenes::{refusal, staged, survives};
use support::Subject;
use tempfile::TempDir;

const PROGRAM: &str = "sockets";

#[track_caller]
fn assert_unusable(image: &Whole, setting: Setting, words: &str) {
    let error = refusal(image, setting);
    assert!(matches!(&error, Error::Unsupported(cause) if cause.contains(words)), "{error:?}");
}

/// The image of a process with one listener, which has been killed, and the listener's port.
fn dead_listener(address: &str) -> (Whole, u16, TempDir) {
    let (mut subject, directory) = staged(PROGRAM, &["listener", address]);
    (subject.image().unwrap(), subject.ask("port").parse().unwrap(), directory)
}

#[test]
fn pairs_keep_their_messages_options_shutdowns_and_closed_ends() {
    survives(PROGRAM, "pairs");
}

#[test]
fn connections_keep_their_names_listeners_and_waiting_clients() {
    survives(PROGRAM, "connections");
}

#[test]
fn datagrams_keep_their_senders() {
    survives(PROGRAM, "datagrams");
}

#[test]
fn tcp_and_udp_sockets_keep_their_addresses_and_options() {
    survives(PROGRAM, "internet");
}

#[test]
fn blocked_calls_neither_fail_nor_end_short() {
    survives(PROGRAM, "blocked");
}

#[test]
fn a_time_limit_runs_out_however_often_images_are_taken() {
    let (mut subject, directory) = staged(PROGRAM, &["time_limit"]);
    let began = Instant::now();
    while !directory.path().join("timed-out").exists() {
        assert!(began.elapsed() < Duration::from_secs(60), "the call never ends");
        assert!(matches!(subject.image(), Ok(_) | Err(Error::NotNow(_))));
    }
    assert_eq!(subject.ask("go on"), "done");
}

#[test]
fn two_busy_processes_lose_no_byte_between_them() {
    let has_namespaces = Setting::try_namespaces().is_ok();
    let setting = || Setting { has_namespaces, ..Setting::default() };
    let (mut subject, _directory) = Subject::start_in(setting(), PROGRAM, &["processes"]);
    assert_eq!(subject.ask("begin"), "stopped");
    for _ in 0..20 {
        subject.image().unwrap();
        let image = subject.image().unwrap();
        assert_eq!(subject.ask("go on"), "done");
        subject = Subject::with(|given| image.restore(given, setting())).unwrap();
    }
    assert_eq!(subject.ask("go on"), "done");
}

#[test]
fn empty_messages_are_saved_once_and_never_left_out() {
    let (mut subject, _directory) = staged(PROGRAM, &["empty_messages"]);
    let image = subject.image().unwrap();
    assert!(matches!(subject.image(), Err(Error::NotNow(cause)) if cause.contains("empty")));
    assert_eq!(subject.ask("go on"), "done");
    subject.image().unwrap();
    assert_eq!(Subject::restore(&image).ask("go on"), "done");
}

#[test]
fn what_cannot_be_saved_is_named_and_left_as_it_was() {
    for (scene, words, passes) in [
        ("in_flight", "descriptors", true),
        ("credentials", "credentials", true),
        ("unaccepted", "yet to accept", true),
        ("unread_datagram", "yet to read", true),
        ("unreported_error", "yet to report", true),
        ("tcp", "has a network connection", false),
        ("multicast", "multicast", false),
        ("moved", "no longer leads to it", false),
    ] {
        let (mut subject, _directory) = staged(PROGRAM, &[scene]);
        let error = subject.image().err().expect(scene);
        assert!(error.to_string().contains(words), "{scene}: {error}");
        assert_eq!(matches!(error, Error::NotNow(_)), passes, "{scene}");
        assert_eq!(subject.ask("go on"), "done", "{scene}");
        subject.image().expect(scene);
    }
}

#[test]
fn a_peer_outside_is_refused_whether_or_not_it_has_accepted() {
    let (mut subject, directory) = staged(PROGRAM, &["outside"]);
    let listener = UnixListener::bind(directory.path().join("outside")).unwrap();
    assert_eq!(subject.ask("connect"), "stopped");
    assert!(matches!(subject.image(), Err(Error::Unsupported(cause)) if cause.contains("listens")));
    let (mut peer, _) = listener.accept().unwrap();
    assert!(!subject.process.could_be_captured());
    assert!(matches!(subject.image(), Err(Error::Unsupported(cause)) if cause.contains("outside")));
    assert_eq!(subject.ask("go on"), "done");
    assert_eq!(std::io::read_to_string(&mut peer).unwrap(), "x");
}

#[test]
fn only_its_own_stale_file_is_removed() {
    let (image, _, directory) = dead_listener("/door");
    let door = directory.path().join("door");
    let alive = Subject::restore(&image);
    assert_unusable(&image, Setting::default(), "is taken");
    UnixStream::connect(&door).expect("the living incarnation keeps its file");
    drop(alive);

    std::fs::remove_file(&door).unwrap();
    drop(UnixListener::bind(&door).unwrap());
    // A newer one might be a later incarnation's.
    assert!(
        std::process::Command::new("touch")
            .args(["-d", "2001-01-01"])
            .arg(&door)
            .status()
            .unwrap()
            .success()
    );
    assert_unusable(&image, Setting::default(), "is taken");
    std::fs::remove_file(&door).unwrap();
    std::fs::write(&door, "a file").unwrap();
    assert_unusable(&image, Setting::default(), "is taken");
    assert_eq!(std::fs::read_to_string(&door).unwrap(), "a file");

    std::fs::remove_file(&door).unwrap();
    let _restored = Subject::restore(&image);
    UnixStream::connect(&door).unwrap();
}

#[test]
fn a_port_that_is_taken_fails_the_restore_and_one_that_lingers_delays_it() {
    let (image, port, _directory) = dead_listener("tcp");
    let other = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).unwrap();
    assert_unusable(&image, Setting::default(), &format!("127.0.0.1:{port} is in use"));
    drop(other);

    // The end that closes first is left in TIME_WAIT.
    let mut subject = Subject::restore(&image);
    let mut client = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap();
    assert_eq!([subject.ask("port"), subject.ask("go on")], [port.to_string(), "done".into()]);
    assert_eq!(client.read(&mut [0]).unwrap(), 0);
    drop((client, subject));
    let error = refusal(&image, Setting::default());
    assert!(error.is_shortage() && error.to_string().contains("closed connections"), "{error}");
}

#[test]
fn another_hosts_address_fails_the_restore() {
    let (mut image, port, _directory) = dead_listener("tcp");
    let [own, foreign] = [[127, 0, 0, 1], [203, 0, 113, 7]]
        .map(|host| codec::encode(&(Ipv4Addr::from(host), port)).to_vec());
    let mut bytes = codec::encode(&image.description).to_vec();
    let place = bytes.windows(own.len()).rposition(|found| found == own).unwrap();
    bytes[place..][..own.len()].copy_from_slice(&foreign);
    image.description = codec::decode(&bytes).unwrap();
    assert_unusable(&image, Setting::default(), "is not this host's");
}

#[test]
fn a_confined_rank_gets_back_only_what_it_could_have_made() {
    let confined = || {
        let confinement = Confinement { readable: vec!["/".into()], ..Confinement::default() };
        Setting { confinement: Some(confinement), ..Setting::default() }
    };
    for scene in [&["listener", "tcp"][..], &["listener", "@door"], &["datagrams"], &["pairs"]] {
        let (mut subject, _directory) = staged(PROGRAM, scene);
        assert_unusable(&subject.image().unwrap(), confined(), "a confined rank may not have");
    }
    let (mut subject, _directory) = staged(PROGRAM, &["stream"]);
    let image = subject.image().unwrap();
    let mut restored = Subject::with(|given| image.restore(given, confined())).unwrap();
    assert_eq!(restored.ask("go on"), "done");
}

#[test]
fn the_export_for_criu_refuses_a_socket() {
    let (mut subject, _directory) = staged(PROGRAM, &["stream"]);
    let (image, export) = (subject.image().unwrap(), TempDir::new().unwrap());
    let error = criu::Export::begin(&image.description, &[], export.path()).err();
    assert!(matches!(&error, Some(Error::Unsupported(it)) if it.contains("socket")), "{error:?}");
}
