//! What a member may not do, with a key that is valid.

use std::time::Duration;

use cmde_protocol::access::{Admission, Pass};
use cmde_protocol::channel::{self, Entry, RequestBody};
use cmde_protocol::client::{Reply, Request};
use cmde_protocol::control::{Join, Report};
use cmde_protocol::store::{self, ImageKey};
use cmde_protocol::{
    Address, AttemptId, ChannelId, Epoch, Frame, ImageId, Incarnation, IncarnationNumber, JobId,
    Message, Owner, Rank, Role, staging,
};
use cmde_transport::{Credentials, Link, Network, Token};

use crate::support::ring::{SCENES, await_more_steps, end_ring};
use crate::support::{Cluster, Scratch};

#[test]
fn a_user_has_its_own_jobs_and_hears_of_no_others() {
    let scratch = Scratch::new();
    let cluster = Cluster::open(&scratch, "--executors 2");
    let [first, second, laptop, admin] =
        ["--user first", "", "--user first", "--admin"].map(|options| cluster.user(options));
    assert_eq!(
        first.run("submit --job-name confidential --account other sleep 600").output(),
        "1\n"
    );
    assert_eq!(cluster.job(1).await_running().account, "first");
    for words in [
        "status 1",
        "logs 1",
        "wait 1",
        "cancel 1",
        "suspend 1",
        "resume 1",
        "history 1",
        "tasks 1",
        "rerun 1",
        "fetch 1",
        "purge 1",
        "image list 1",
        "submit -d afterany:1 true",
    ] {
        second.run(words).assert_failed(2, "no job 1");
    }
    for words in ["status", "history"] {
        assert!(!second.run(words).output().contains("confidential"));
        assert!(laptop.run(words).output().contains("confidential"));
    }
    for words in ["invite client", "members", "revoke ex-1", "drain ex-1", "allocate slurm --max 1"]
    {
        first.run(words).assert_failed(2, "administrator");
    }
    admin.run("cancel 1").output();
    let key = cluster.members().into_iter().find(|one| one.token.is_some()).unwrap().id;
    admin.run(&format!("revoke {key}")).output();
    first.run("status").assert_failed(2, "has been revoked");
    laptop.run("status 1").output();
}

/// The first answer that is not in passing, or `None` if the link is closed.
async fn answer(mut link: Link, frames: Vec<Frame>) -> Option<Message> {
    for frame in frames {
        link.writer.send(frame).await.ok()?;
    }
    let answer = tokio::time::timeout(Duration::from_secs(120), link.reader.receive()).await;
    answer.expect("it is answered or closed").ok().map(|frame| frame.message)
}

/// Found as any stranger could find it, by its port.
pub fn address_of(cluster: &Cluster, id: &str, like: &Address) -> Address {
    let listening = crate::lifecycle::sockets(cluster.pid_of(id), "tcp");
    let row = listening.iter().find(|row| row[3] == "0A").unwrap();
    let port = u16::from_str_radix(row[1].rsplit(':').next().unwrap(), 16).unwrap();
    Address { ip: Some(([127, 0, 0, 1], port).into()), ..like.clone() }
}

#[tokio::test]
async fn an_executor_cannot_submit_or_touch_a_job_that_it_was_not_given() {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::open(&scratch, "--executors 2");
    let job = cluster.submit("-n 2 --checkpoint-every 100ms ./scenes ring", &[]);
    let before = job.await_running();
    let token = Token::parse(&cluster.invite("executor").text).unwrap();
    let Credentials { keys, dispatcher, .. } =
        token.redeem("stray", async |_| false).await.unwrap();
    let network = Network::new(keys);
    let ask = async |id: &str, role, frames| {
        let link = network.connect(&address_of(&cluster, id, &dispatcher), role).await;
        answer(link.unwrap(), frames).await
    };
    let ask_dispatcher = async |frame: Frame| {
        answer(network.connect(&dispatcher, Role::Dispatcher).await.unwrap(), vec![frame]).await
    };
    let (attempt, rank) = (AttemptId(1), Rank(0));
    let incarnation = Incarnation { attempt, rank, number: IncarnationNumber(1) };

    for request in [Request::Cancel(JobId::new(1)), Request::Status(None), Request::Members] {
        let reply = ask_dispatcher(request.into()).await;
        assert!(matches!(reply, Some(Message::ClientReply(Reply::Refused(_)))), "{reply:?}");
    }
    for request in [
        staging::Request::Deliver(incarnation, Vec::new()),
        staging::Request::Deliveries { of: JobId::new(1), after: None },
    ] {
        let reply = ask_dispatcher(request.into()).await;
        assert!(
            matches!(reply, Some(Message::StagingReply(staging::Reply::Failed(_)))),
            "{reply:?}"
        );
    }
    let as_a_server = Join::new(Role::ChannelMemory, 1, 1, "stray".into(), 1, Address::default());
    assert_eq!(ask_dispatcher(Report::Join(Box::new(as_a_server)).into()).await, None);

    let forged = || Frame::from(Pass { attempt, savepoint: None, seal: [0; 32] });
    let fence = Frame::from(channel::Request {
        channel: ChannelId { attempt, owner: Owner::Rank(rank) },
        term: Epoch(1),
        incarnation: IncarnationNumber(9),
        body: RequestBody::Log(Entry::Fence(Default::default())),
    });
    for frames in [vec![fence.clone()], vec![forged(), fence]] {
        assert_eq!(ask(&before.ranks[0].channel[0], Role::ChannelMemory, frames).await, None);
    }
    let image = ImageKey::Image {
        attempt,
        rank,
        id: ImageId { incarnation: IncarnationNumber(1), number: 1 },
    };
    for request in [store::Request::Commit(image), store::Request::List(image)] {
        let reply = ask("cs-1", Role::CheckpointServer, vec![forged(), request.into()]).await;
        let is_refused = |reply: &store::Reply| matches!(reply, store::Reply::Failed(cause) if cause.contains("not this caller's"));
        assert!(
            matches!(&reply, Some(Message::StoreReply(reply)) if is_refused(reply)),
            "{reply:?}"
        );
    }

    let link = token.connect_as_guest().await.unwrap();
    let reply = answer(link, vec![Request::Status(None).into()]).await;
    let says_why = |cause: &str| cause.contains("no certificate");
    assert!(
        matches!(&reply, Some(Message::Admission(Admission::Refused(cause))) if says_why(cause)),
        "{reply:?}"
    );

    await_more_steps(&scratch, 0);
    assert_eq!(job.rank(0).pid, before.ranks[0].pid);
    end_ring(&job);
}
