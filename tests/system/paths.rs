//! Direct paths between ranks on different executors.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use cmde_protocol::access::KeyId;
use cmde_protocol::limits::PATHS;
use cmde_protocol::path::{Call, Contact};
use cmde_protocol::status::{JobStatus, RankStatus};
use cmde_protocol::{Address, AttemptId, Incarnation, IncarnationNumber, Rank, Role, Transport};
use cmde_transport::{Credentials, Error, Network, Token};
use nix::sys::signal::Signal;

use crate::lifecycle::sockets;
use crate::rights::address_of;
use crate::support::ring::{SCENES, await_more_steps, end_ring, start_afresh, steps_taken};
use crate::support::{Cluster, Scratch, send_signal, wait_until};

const MIXED: &str = "./scenes mixed 300000";

#[test]
fn ranks_get_a_path_with_no_setting_and_again_after_images_and_kills() {
    for transport in ["unix", "tcp", "auto"] {
        let scratch = Scratch::with_program(SCENES);
        let cluster =
            Cluster::start(&scratch, &format!("--executors 2 --slots 1 --transport {transport}"));
        let job = cluster.submit(&format!("-n 2 --checkpoint-every 100ms {MIXED}"), &[]);
        job.await_route(true);
        let table = cluster.run("status 1").output();
        let cells = |start| {
            Vec::from_iter(
                table.lines().find(|row| row.starts_with(start)).unwrap().split_whitespace(),
            )
        };
        let column = cells("RANK").iter().position(|&name| name == "DIRECT").unwrap();
        assert_eq!(cells("0 ")[column..column + 2], ["1", "-"], "{table}");
        job.await_images(0, 2);
        assert!(job.kill_rank(0).image.is_some());
        job.await_route(true);
        job.await_images(1, 2);
        assert!(job.kill_executor_of(1).image.is_some());
        job.await_route(true);
        await_more_steps(&scratch, 0);
        end_ring(&job);
    }
}

#[test]
fn the_channel_carries_all_under_its_own_route_and_over_quic() {
    for (transport, route, relayed) in [("tls", "channel", &[][..]), ("quic", "auto", &[1])] {
        let scratch = Scratch::with_program(SCENES);
        let cluster =
            Cluster::start(&scratch, &format!("--executors 2 --slots 1 --transport {transport}"));
        let job = cluster.submit(&format!("-n 2 --route {route} {MIXED}"), &[]);
        wait_until("a path would have been made long ago", || steps_taken(&scratch, 0) > 200);
        job.until("the route is told", |job| job.ranks[0].relayed == relayed);
        assert!(
            job.rank(0).direct.is_empty() && sockets(job.rank(0).pid.unwrap(), "tcp").is_empty()
        );
        end_ring(&job);
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Harm {
    Cut,
    Swallow,
    Garble,
}

#[derive(Default)]
struct Traffic {
    /// It strikes after so many more bytes, of either way.
    harm: Option<(usize, Harm)>,
    has_shown_words: bool,
}

/// Stands between two executors, as a forwarded port does.
struct Middlebox(Arc<Mutex<Traffic>>);

impl Middlebox {
    fn new(outside: TcpListener, inside: SocketAddr) -> Self {
        let this = Self(Arc::default());
        let traffic = this.0.clone();
        std::thread::spawn(move || {
            for caller in outside.incoming().flatten() {
                let Ok(callee) = TcpStream::connect(inside) else { return };
                for ends in [[&caller, &callee], [&callee, &caller]] {
                    let (ends, traffic) =
                        (ends.map(|end| end.try_clone().unwrap()), traffic.clone());
                    std::thread::spawn(move || Self::carry(ends, &traffic));
                }
            }
        });
        this
    }

    fn carry([mut from, mut to]: [TcpStream; 2], traffic: &Mutex<Traffic>) {
        let (mut room, mut swallows) = (vec![0; 1 << 16], false);
        to.set_nodelay(true).unwrap();
        while let Ok(len @ 1..) = from.read(&mut room) {
            let mut traffic = traffic.lock().unwrap();
            traffic.has_shown_words |= memchr::memmem::find(&room[..len], b"plain words").is_some();
            let harm = traffic.harm.take_if(|(after, _)| *after < len && !swallows);
            traffic.harm.iter_mut().for_each(|(after, _)| *after = after.saturating_sub(len));
            drop(traffic);
            let passed = match harm {
                Some((after, Harm::Garble)) => {
                    room[after] ^= 1;
                    len
                }
                Some((after, Harm::Cut | Harm::Swallow)) => after,
                None => len * usize::from(!swallows),
            };
            swallows |= matches!(harm, Some((_, Harm::Swallow)));
            if to.write_all(&room[..passed]).is_err() || matches!(harm, Some((_, Harm::Cut))) {
                break;
            }
        }
        let _ = [from, to].map(|end| end.shutdown(Shutdown::Both));
    }
}

fn survives_harm_at_any_byte(transport: &str, recovery: &str) {
    let scratch = Scratch::with_program(SCENES);
    let links = format!("--listen 127.0.0.1:0 --transport {transport}");
    let cluster = Cluster::start(&scratch, &format!("{links} --executors 0"));
    let outside = TcpListener::bind("127.0.0.1:0").unwrap();
    let lent = "executor --slots 1 --share .";
    let callee = cluster.join(&format!(
        "{lent} --listen 127.0.0.1:0 --advertise {}",
        outside.local_addr().unwrap()
    ));
    let inside = address_of(&cluster, &callee.status.id, &Address::default()).ip.unwrap();
    let (_caller, middlebox) = (cluster.join(lent), Middlebox::new(outside, inside));
    let options = format!("--recovery {recovery} --savepoint-every 1s --log-quota 4M");
    let job = cluster.submit(&format!("-n 2 {options} {MIXED}"), &[]);
    job.await_route(true);
    let before = job.status().ranks;
    for harm in [
        (3, Harm::Cut),
        (70_001, Harm::Swallow),
        (40_000, Harm::Garble),
        (250_000, Harm::Cut),
        (0, Harm::Garble),
    ] {
        middlebox.0.lock().unwrap().harm = Some(harm);
        // It can strike only a path that has been made again.
        job.until(&format!("{harm:?} strikes"), |_| middlebox.0.lock().unwrap().harm.is_none());
        await_more_steps(&scratch, 0);
    }
    let pids = |ranks: &[RankStatus]| Vec::from_iter(ranks.iter().map(|rank| rank.pid));
    assert_eq!(pids(&job.status().ranks), pids(&before));
    assert_eq!(middlebox.0.lock().unwrap().has_shown_words, transport == "tcp");
    end_ring(&job);
}

#[test]
fn an_encrypted_path_shows_no_payload_and_may_be_cut_stalled_or_garbled() {
    survives_harm_at_any_byte("auto", "auto");
}

#[test]
fn so_may_a_plain_path() {
    survives_harm_at_any_byte("tcp", "auto");
}

#[test]
fn so_may_the_path_of_a_job_that_keeps_no_log() {
    survives_harm_at_any_byte("tcp", "job");
}

#[test]
fn a_job_that_keeps_no_log_goes_back_to_savepoints_that_have_what_was_on_its_paths() {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::start(&scratch, "--executors 2 --slots 2 --transport tls");
    let job =
        cluster.submit("-n 4 --recovery job --savepoint-every 100ms ./scenes mixed 3000000", &[]);
    for attempt in 1..=3 {
        let has_paths = |job: &JobStatus| {
            job.attempt == attempt && job.ranks.iter().all(|rank| rank.direct.len() == 2)
        };
        let before = job.until("all have their paths", has_paths).savepoints;
        let saved = job.until("it is saved again", |job| job.savepoints >= before + 2);
        crate::support::kill(saved.ranks[0].pid.unwrap());
    }
    job.until("it has gone back", |job| job.attempt == 4);
    scratch.go();
    job.wait().output();
    assert!(crate::support::ring::is_ring_output(&job.logs().stdout));
}

#[test]
fn a_rank_that_runs_on_under_a_frozen_executor_is_replaced_and_does_no_harm() {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::start(&scratch, "--executors 3 --slots 1 --transport tls --timeout 2s");
    // With no file calls, nothing but its outbox holds the old incarnation back.
    let words = "builtin:laplace --size 101 --sweeps 60000";
    let reference = scratch.run(&format!("run -n 2 {words}")).output();
    let job = cluster.submit(&format!("-n 2 --checkpoint-every 200ms {words}"), &[]);
    job.await_route(true);
    let before = job.rank(0);
    let executor = cluster.pid_of(before.executor.as_ref().unwrap());
    send_signal(executor, Signal::SIGSTOP);
    job.await_recovery(&before);
    send_signal(executor, Signal::SIGCONT);
    assert_eq!(job.output(), reference);
}

#[test]
fn a_file_stays_guarded_while_a_replay_reads_what_only_a_path_had_told_of() {
    let scratch = Scratch::with_program(SCENES);
    scratch.write("input", [1; 100]);
    let cluster = Cluster::start(&scratch, "--executors 3 --slots 1 --timeout 1m");
    let job =
        cluster.submit("-n 2 --checkpoint-every 1h --savepoint-every 1h ./scenes reader", &[]);
    job.await_route(true);
    let before = job.rank(0);
    let executor = cluster.pid_of(before.executor.as_ref().unwrap());
    send_signal(executor, Signal::SIGSTOP);
    scratch.write("frozen", "");
    job.await_output("heard\n");
    crate::support::kill(executor);
    job.await_recovery(&before);
    scratch.go();
    assert_eq!(job.output(), "heard\n100\n");
}

#[test]
fn an_executor_with_a_token_listens_only_if_its_owner_allows_it() {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::open(&scratch, "--executors 0");
    let lent = "executor --slots 1 --share .";
    let silent = cluster.join(lent);
    assert!(sockets(silent.status.pid, "tcp").iter().all(|row| row[3] != "0A"));
    for (options, is_direct) in [("", false), ("--take-calls", true)] {
        let other = cluster.join(&format!("{lent} {options}"));
        let job = cluster.submit("-n 2 ./scenes ring", &[]);
        wait_until("a path would have been made long ago", || steps_taken(&scratch, 0) > 100);
        job.await_route(is_direct);
        end_ring(&job);
        start_afresh(&scratch);
        is_direct.then(|| cluster.submit("-n 2 ./scenes redirect", &[]).output());
        cluster.run(&format!("drain {}", other.status.id)).output();
    }
}

#[test]
fn an_owner_who_allows_no_paths_or_limits_the_bandwidth_gets_none() {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::open(&scratch, "--executors 1 --slots 1");
    for options in ["--no-direct-paths", "--bandwidth 100M"] {
        let words = format!("executor --slots 1 --share . {options}");
        scratch.run(&format!("{words} --listen 127.0.0.1:0")).assert_failed(2, "--listen");
        let lent = cluster.join(&words);
        let job = cluster.submit("-n 2 ./scenes ring", &[]);
        wait_until("a path would have been made long ago", || steps_taken(&scratch, 0) > 100);
        job.await_route(false);
        end_ring(&job);
        start_afresh(&scratch);
        cluster.run(&format!("drain {}", lent.status.id)).output();
    }
}

#[tokio::test]
async fn a_stranger_and_a_rank_of_another_job_are_refused() {
    let (scratch, elsewhere) = (Scratch::with_program(SCENES), Scratch::new());
    let cluster = Cluster::open(&scratch, "--executors 2 --slots 3");
    let _other_cluster = Cluster::open(&elsewhere, "--executors 0");
    let job = cluster.submit("-n 4 ./scenes ring", &[]);
    let has_a_path = |rank: &RankStatus| !rank.direct.is_empty();
    let ranks = job.until("there is a path", |job| job.ranks.iter().any(has_a_path)).ranks;
    let callee = ranks.into_iter().find(has_a_path).unwrap();
    cluster.submit("-n 2 sleep 600", &[]).await_running();

    let founder =
        |scratch: &Scratch| Credentials::load(&scratch.path("cluster"), Role::Executor).unwrap();
    let invited = async |role| {
        let token = Token::parse(&cluster.invite(role).text).unwrap();
        token.redeem("stray", async |_| false).await.unwrap()
    };
    let id = callee.executor.unwrap();
    let address = address_of(&cluster, &id, &Address::default());
    let contact = Contact { id: id.parse().unwrap(), key: KeyId::FOUNDER, address };
    let incarnation = |attempt, rank, number| Incarnation {
        attempt: AttemptId(attempt),
        rank: Rank(rank),
        number: IncarnationNumber(number),
    };
    let (peer, to) = (callee.direct[0], incarnation(1, callee.rank, 1));
    let call = async |credentials: Credentials, from, transport| {
        Network::new(credentials.keys)
            .dial_path(&contact, transport, Call { from, to })
            .await
            .map(drop)
    };
    let rightful = incarnation(1, peer, 1);
    for stranger in [founder(&elsewhere), invited("client").await, invited("channel-memory").await]
    {
        assert!(call(stranger, rightful, Transport::Auto).await.is_err());
    }
    assert!(call(founder(&scratch), rightful, Transport::Tcp).await.is_err(), "without encryption");
    let others = [0, 1]
        .map(|rank| incarnation(2, rank, 1))
        .into_iter()
        .chain([incarnation(1, peer, 2), incarnation(1, 9, 1)]);
    for (credentials, from) in
        others.map(|from| (founder(&scratch), from)).chain([(invited("executor").await, rightful)])
    {
        assert!(
            matches!(call(credentials, from, Transport::Auto).await, Err(Error::Refused(_))),
            "{from:?}"
        );
    }
    let mut unknown = TcpStream::connect(contact.address.ip.unwrap()).unwrap();
    unknown.write_all(&[1; 99]).unwrap();
    let mut answer = Vec::new();
    let _ = unknown.read_to_end(&mut answer);
    assert!(answer.first().is_none_or(|&byte| byte == 21), "at most an alert of TLS: {answer:?}");
    // The same call passes with the key and the incarnation that the dispatcher has named.
    call(founder(&scratch), rightful, Transport::Auto).await.unwrap();
    await_more_steps(&scratch, 0);
    end_ring(&job);
}

#[test]
fn paths_are_bounded_and_idle_ones_give_way_to_those_in_use() {
    let (scratch, ranks) = (Scratch::with_program(SCENES), 2 * PATHS + 8);
    let cluster = Cluster::start(&scratch, &format!("--executors 2 --slots {}", ranks / 2));
    let job = cluster
        .submit(&format!("-n {ranks} --recovery rank --checkpoint-every 1h ./scenes crowd"), &[]);
    let is_at_its_limit = |rank: &RankStatus| rank.direct.len() == PATHS && rank.relayed.len() == 4;
    let all = job.until("most have all that they may", |job| {
        job.ranks.iter().filter(|rank| is_at_its_limit(rank)).count() > ranks / 2
    });
    // A rank has a few sockets of other kinds.
    assert!(all.ranks.iter().all(|rank| sockets(rank.pid.unwrap(), "unix").len() <= PATHS + 4));
    scratch.write("done", "");
    let has_its_partner = |rank: &RankStatus| rank.direct.contains(&(ranks as u32 - 1 - rank.rank));
    job.until("each pair that still talks has a path", |job| job.ranks.iter().all(has_its_partner));
    scratch.go();
    job.output();
}
