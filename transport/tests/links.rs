//! Links over real sockets on loopback.

use bytes::Bytes;
use cmde_protocol::control::Report;
use cmde_protocol::{Address, Frame, Role};
use cmde_transport::{Event, Hub, Keys, Listener, Network};

fn network(keys: &[Keys], role: Role) -> Network {
    Network::new(Some(keys[Role::ALL.iter().position(|known| *known == role).unwrap()].clone()))
}

fn loopback() -> Address {
    Address { unix: None, quic: Some(([127, 0, 0, 1], 0).into()) }
}

fn large_frame() -> Frame {
    Frame::carrying(
        Report::Heartbeat(Vec::new()),
        Bytes::from_iter((0..1 << 20).map(|at| (at % 251) as u8)),
    )
}

#[tokio::test]
async fn quic_carries_frames_and_proves_the_callers_role() {
    let keys = Keys::generate().unwrap();
    let mut listener = network(&keys, Role::Dispatcher).listen(loopback()).unwrap();
    let mut link =
        network(&keys, Role::Executor).connect(&listener.address, Role::Dispatcher).await.unwrap();
    link.writer.send(large_frame()).await.unwrap();
    let mut accepted = listener.accept().await;
    assert_eq!(accepted.role, Some(Role::Executor));
    assert_eq!(accepted.reader.receive().await.unwrap(), large_frame());
}

#[tokio::test]
async fn quic_refuses_a_server_of_another_cluster_or_role() {
    let (keys, strangers) = (Keys::generate().unwrap(), Keys::generate().unwrap());
    for impostor in [network(&strangers, Role::Dispatcher), network(&keys, Role::Executor)] {
        let listener = impostor.listen(loopback()).unwrap();
        let error = network(&keys, Role::Client)
            .connect(&listener.address, Role::Dispatcher)
            .await
            .err()
            .unwrap();
        assert!(error.to_string().contains("certificate"), "{error}");
    }
}

#[tokio::test]
async fn quic_refuses_a_caller_of_another_cluster() {
    let (keys, strangers) = (Keys::generate().unwrap(), Keys::generate().unwrap());
    let listener = network(&keys, Role::Dispatcher).listen(loopback()).unwrap();
    // It trusts the server, but its own certificate comes from elsewhere.
    let mut stranger = serde_json::to_value(&strangers[0]).unwrap();
    stranger["authority"] = serde_json::to_value(&keys[0]).unwrap()["authority"].take();
    let stranger = Network::new(Some(serde_json::from_value(stranger).unwrap()));
    let call = async {
        stranger
            .connect(&listener.address, Role::Dispatcher)
            .await?
            .call(Report::Heartbeat(Vec::new()))
            .await
    };
    let error = format!("{:?}", call.await.unwrap_err());
    assert!(error.contains("certificate"), "{error}");
}

#[tokio::test]
async fn a_dialled_link_waits_for_its_server_and_comes_back_after_a_break() {
    let address = Address { unix: Some(Listener::fresh_name(Role::Dispatcher)), quic: None };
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
