//! Links over real sockets on loopback.

use bytes::Bytes;
use cmde_protocol::access::{KeyId, Peer};
use cmde_protocol::control::Report;
use cmde_protocol::pool::Buffer;
use cmde_protocol::{Address, Frame, Role, Transport};
use cmde_transport::{Event, Hub, Keys, Listener, Network};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

fn network(keys: &[Keys], role: Role) -> Network {
    Network::new(Some(keys[Role::ALL.iter().position(|known| *known == role).unwrap()].clone()))
}

const TRANSPORTS: [Transport; 4] =
    [Transport::Auto, Transport::Quic, Transport::Tls, Transport::Tcp];

fn loopback(transport: Transport) -> Address {
    Address { unix: None, ip: Some(([127, 0, 0, 1], 0).into()), transport, name: None }
}

fn large_frame() -> Frame {
    Frame::carrying(
        Report::Heartbeat(Vec::new()),
        Bytes::from_iter((0..1 << 20).map(|at| (at % 251) as u8)),
    )
}

#[tokio::test]
async fn each_transport_carries_frames_both_ways_and_proves_the_callers_role() {
    let keys = Keys::generate().unwrap();
    for transport in TRANSPORTS {
        let mut listener = network(&keys, Role::Dispatcher).listen(loopback(transport)).unwrap();
        let (caller, address) = (network(&keys, Role::Executor), listener.address.clone());
        let call =
            async { caller.connect(&address, Role::Dispatcher).await?.call(large_frame()).await };
        let echo = async {
            let mut link = listener.accept().await;
            let frame = link.reader.receive().await.unwrap();
            link.writer.send(frame).await.unwrap();
            link
        };
        let (answer, link) = tokio::join!(call, echo);
        assert_eq!(
            (answer.unwrap(), link.peer),
            (large_frame(), Peer::Member(Role::Executor, KeyId::FOUNDER))
        );
    }
}

#[tokio::test]
async fn a_server_of_another_cluster_or_role_is_refused() {
    let (keys, strangers) = (Keys::generate().unwrap(), Keys::generate().unwrap());
    let caller = network(&keys, Role::Client);
    for transport in TRANSPORTS {
        for impostor in [network(&strangers, Role::Dispatcher), network(&keys, Role::Executor)] {
            let listener = impostor.listen(loopback(transport)).unwrap();
            let error = caller.connect(&listener.address, Role::Dispatcher).await.err().unwrap();
            assert!(error.to_string().contains("certificate"), "{transport:?}: {error}");
        }
    }
}

#[tokio::test]
async fn a_caller_of_another_cluster_is_refused() {
    let (keys, strangers) = (Keys::generate().unwrap(), Keys::generate().unwrap());
    // It trusts the server, but its own certificate comes from elsewhere.
    let mut stranger = serde_json::to_value(&strangers[0]).unwrap();
    stranger["authority"] = serde_json::to_value(&keys[0]).unwrap()["authority"].take();
    let stranger = Network::new(Some(serde_json::from_value(stranger).unwrap()));
    for transport in TRANSPORTS {
        let listener = network(&keys, Role::Dispatcher).listen(loopback(transport)).unwrap();
        let call = async {
            let mut link = stranger.connect(&listener.address, Role::Dispatcher).await?;
            link.call(Report::Heartbeat(Vec::new())).await
        };
        let error = format!("{:?}", call.await.unwrap_err());
        let names_the_cause =
            ["certificate", "DecryptError"].iter().any(|word| error.contains(word));
        assert!(names_the_cause, "{transport:?}: {error}");
    }
}

#[tokio::test]
async fn a_caller_that_wants_encryption_never_goes_without() {
    let keys = Keys::generate().unwrap();
    for (served, wanted) in [(Transport::Tcp, Transport::Tls), (Transport::Tls, Transport::Tcp)] {
        let listener = network(&keys, Role::Dispatcher).listen(loopback(served)).unwrap();
        let address = Address { transport: wanted, ..listener.address.clone() };
        let outcome = network(&keys, Role::Client).connect(&address, Role::Dispatcher).await;
        let error = outcome.err().unwrap().to_string();
        assert!(error.contains("NoApplicationProtocol"), "{error}");
    }
}

/// The relay takes TCP alone, so `auto` has to do without QUIC, for the dispatcher too.
#[tokio::test]
async fn only_plain_tcp_can_be_read_on_the_way() {
    const TEXT: &[u8] = b"what one rank tells another";
    let keys = Keys::generate().unwrap();
    for transport in [Transport::Auto, Transport::Tls, Transport::Tcp] {
        let mut listener = network(&keys, Role::Dispatcher).listen(loopback(transport)).unwrap();
        let relay = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (server, address) = (
            listener.address.ip.unwrap(),
            Address { ip: relay.local_addr().ok(), ..loopback(transport) },
        );
        let overheard = tokio::spawn(async move {
            let (mut from_caller, mut to_caller) = relay.accept().await.unwrap().0.into_split();
            let (mut from_server, mut to_server) =
                TcpStream::connect(server).await.unwrap().into_split();
            tokio::spawn(async move { tokio::io::copy(&mut from_server, &mut to_caller).await });
            let mut all = Vec::new();
            while let Ok(count @ 1..) = from_caller.read_buf(&mut all).await {
                to_server.write_all(&all[all.len() - count..]).await.unwrap();
            }
            all
        });
        let mut link =
            network(&keys, Role::Client).connect(&address, Role::Dispatcher).await.unwrap();
        link.writer
            .send(Frame::carrying(Report::Heartbeat(Vec::new()), TEXT.into()))
            .await
            .unwrap();
        assert_eq!(listener.accept().await.reader.receive().await.unwrap().payload, TEXT);
        drop(link);
        let is_legible = overheard.await.unwrap().windows(TEXT.len()).any(|part| part == TEXT);
        assert_eq!(is_legible, transport == Transport::Tcp);
    }
}

/// The peer reads from the sender's own pages, and the pool would hand those out again at once.
#[tokio::test]
async fn a_payload_that_waits_in_a_unix_socket_is_not_overwritten() {
    const FRAMES: u8 = 100;
    let address =
        Address { unix: Some(Listener::fresh_name(Role::Dispatcher)), ..Address::default() };
    let mut listener = Network::new(None).listen(address.clone()).unwrap();
    let mut hub = Hub::new(Network::new(None), None);
    let id = hub.dial(address, Role::Dispatcher);
    let (_, mut link) = (hub.next().await, listener.accept().await);
    for turn in 0..FRAMES + 20 {
        if turn < FRAMES {
            let mut buffer = Buffer::new(100_000);
            buffer.as_mut().fill(turn);
            hub.send(id, Frame::carrying(Report::Heartbeat(Vec::new()), buffer.freeze()));
            tokio::task::yield_now().await;
        }
        if let Some(due) = turn.checked_sub(20) {
            assert!(link.reader.receive().await.unwrap().payload == vec![due; 100_000]);
        }
    }
}

#[tokio::test]
async fn a_dialled_link_waits_for_its_server_and_comes_back_after_a_break() {
    let address =
        Address { unix: Some(Listener::fresh_name(Role::Dispatcher)), ..Address::default() };
    let mut hub = Hub::new(Network::new(None), None);
    let id = hub.dial(address.clone(), Role::Dispatcher);
    tokio::task::yield_now().await;
    let mut listener = Network::new(None).listen(address).unwrap();
    for _ in 0..2 {
        assert!(matches!(hub.next().await, Event::Up(link, _) if link == id));
        hub.send(id, large_frame());
        assert_eq!(listener.accept().await.reader.receive().await.unwrap(), large_frame());
        assert!(matches!(hub.next().await, Event::Down(link) if link == id));
    }
}
