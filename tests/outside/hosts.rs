//! Several hosts and small disks, in namespaces that these tests make. They need no root, only
//! user namespaces, `ip` and `nft`.

use cmde_protocol::Role;
use cmde_protocol::status::RankStatus;

use crate::support::namespace::{CMDE, Namespace, Network};
use crate::support::ring::{SCENES, await_more_steps, end_ring, start_afresh, steps_taken};
use crate::support::{Cluster, Running, Scratch, wait_until};

fn pids(ranks: &[RankStatus]) -> Vec<Option<u32>> {
    ranks.iter().map(|rank| rank.pid).collect()
}

fn is_stopped(pid: u32) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/stat"))
        .unwrap()
        .rsplit(") ")
        .next()
        .unwrap()
        .starts_with('T')
}

#[test]
fn hosts_that_are_cut_off_are_replaced_pause_their_ranks_and_come_back() {
    let scratch = Scratch::with_program(SCENES);
    let roles = [
        "executor",
        "executor",
        "executor",
        "channel-memory",
        "channel-memory",
        "checkpoint-server",
    ];
    let Network { parts, hosts, cluster, .. } =
        &Network::start(&scratch, "--timeout 5s", &roles, "");
    let host_of = |id: &str| {
        &hosts[parts.iter().position(|part| part.child.id() == cluster.pid_of(id)).unwrap() - 1]
    };
    let cut = |host: &Namespace| {
        host.run("nft add table inet cut; for way in input output; do nft add chain inet cut $way \"{ type filter hook $way priority 0; policy drop; }\"; done")
    };
    let heal = |host: &Namespace| host.run("nft delete table inet cut");

    let job = cluster.submit("-n 2 --checkpoint-every 200ms ./scenes ring", &[]);
    job.await_images(0, 2);
    let before = job.await_running();
    let (executor, old_pid) =
        (host_of(before.ranks[0].executor.as_ref().unwrap()), before.ranks[0].pid.unwrap());
    cut(executor);
    wait_until("the rank that reaches nobody is paused", || is_stopped(old_pid));
    assert!(job.await_recovery(&before.ranks[0]).image.is_some());
    await_more_steps(&scratch, 1);
    heal(executor);
    wait_until("the old incarnation has gone", || !scratch.processes().contains(&old_pid));

    let primary = job.rank(0).channel.remove(0);
    let channel_memory = host_of(&primary);
    cut(channel_memory);
    job.until("its mirror takes over", |job| !job.ranks[0].channel.contains(&primary));
    await_more_steps(&scratch, 1);
    heal(channel_memory);
    job.until("it is filled again", |job| {
        job.warnings.is_empty() && job.ranks[0].channel.len() == 2
    });

    // It reaches the dispatcher, but nobody can call it.
    channel_memory.run("nft add table inet cut; nft add chain inet cut input '{ type filter hook input priority 0; }'; nft add rule inet cut input meta l4proto '{ tcp, udp }' th dport 7000 drop");
    job.until("it is avoided", |job| {
        job.warnings.iter().any(|warning| warning.contains(&format!("cannot reach {primary}")))
            && !job.ranks[0].channel.contains(&primary)
    });
    await_more_steps(&scratch, 1);
    assert_eq!((job.rank(0).incarnation, job.rank(1).pid), (2, before.ranks[1].pid));
    end_ring(&job);
}

#[test]
fn a_job_recovers_where_either_udp_or_tcp_is_blocked() {
    for blocked in ["udp", "tcp"] {
        let scratch = Scratch::with_program(SCENES);
        let roles =
            ["executor", "executor", "channel-memory", "channel-memory", "checkpoint-server"];
        let block = format!(
            "nft add table inet wall; nft add chain inet wall input '{{ type filter hook input priority 0; }}'; nft add rule inet wall input iifname $link meta l4proto {blocked} drop"
        );
        let network = Network::start(&scratch, "", &roles, &block);
        let job = network.cluster.submit("-n 2 --checkpoint-every 200ms ./scenes ring", &[]);
        job.await_images(0, 1);
        assert!(job.kill_rank(0).image.is_some());
        await_more_steps(&scratch, 1);
        end_ring(&job);
    }
}

#[test]
fn a_direct_path_that_is_cut_one_way_gives_way_to_the_relay_and_comes_back() {
    let scratch = Scratch::with_program(SCENES);
    let roles = ["executor", "executor", "channel-memory", "channel-memory", "checkpoint-server"];
    let Network { router, cluster, .. } = &Network::start(&scratch, "", &roles, "");
    for (options, [from, to]) in [("", [1, 2]), ("--recovery job", [2, 1])] {
        let job = cluster.submit(&format!("-n 2 {options} ./scenes mixed 300000"), &[]);
        job.await_route(true);
        let before = job.status().ranks;
        router.run(&format!(
            "nft add table inet cut; nft add chain inet cut forward '{{ type filter hook forward priority 0; }}'
             nft add rule inet cut forward ip saddr 10.0.{from}.2 ip daddr 10.0.{to}.2 drop"
        ));
        job.await_route(false);
        await_more_steps(&scratch, 0);
        router.run("nft delete table inet cut");
        job.await_route(true);
        await_more_steps(&scratch, 0);
        assert_eq!(pids(&job.status().ranks), pids(&before));
        end_ring(&job);
        start_afresh(&scratch);
    }
}

#[test]
fn a_checkpoint_server_with_a_full_disk_says_so_and_keeps_its_images() {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::start(&scratch, "--executors 2 --checkpoint-servers 0");
    let host = Namespace::new(&scratch, "--mount", None);
    host.run("mkdir disk; mount -t tmpfs -o size=64m none disk");
    let _server = host.start(r#"exec "$0" checkpoint-server --state disk/state --cluster cluster"#);
    wait_until("it has joined", || {
        cluster.up().iter().any(|one| one.role == Role::CheckpointServer)
    });
    let job = cluster.submit("-n 2 --checkpoint-every 100ms ./scenes ring", &[]);
    job.await_images(0, 3);
    // Room that an old image frees is taken again.
    let filler =
        host.start("while :; do cat /dev/zero >> disk/filler 2>/dev/null || sleep 0.01; done");
    job.until("it says so", |job| {
        job.warnings
            .iter()
            .any(|warning| warning.contains("cs-1 cannot write to its disk: No space left"))
            && job
                .events
                .iter()
                .any(|event| event.message.contains("rank 0 cannot be checkpointed"))
    });
    await_more_steps(&scratch, 0);
    assert!(job.kill_rank(0).image.is_some());
    drop(filler);
    host.run("truncate -s 0 disk/filler");
    job.await_images(0, 2);
    job.until("the warning has gone", |job| job.warnings.is_empty());
    end_ring(&job);
}

#[test]
fn a_sleeping_rank_wakes_on_a_host_that_has_been_up_for_less_time() {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::start(&scratch, "--executors 0");
    let older = "--map-root-user --time --monotonic 1000000 --kill-child".split(' ');
    let words: Vec<_> =
        older.chain([CMDE]).chain("executor --state older --cluster cluster".split(' ')).collect();
    let _executor = Running::start(&mut scratch.command("unshare", &words));
    std::fs::write(scratch.path("held"), "").unwrap();
    let job = cluster.submit("-n 1 ./scenes doze", &[]);
    wait_until("it runs", || steps_taken(&scratch, 0) > 0);
    let before = job.await_running().ranks.remove(0);
    cluster.add("executor");
    cluster.run("drain ex-1").output();
    assert!(job.await_recovery(&before).image.is_some());
    let steps = steps_taken(&scratch, 0);
    wait_until("it wakes, and sleeps and wakes again", || steps_taken(&scratch, 0) >= steps + 2);
}

#[test]
fn executors_behind_nat_share_an_address_change_it_and_lose_udp() {
    let scratch = Scratch::with_program(SCENES);
    let centre = Namespace::new(&scratch, "--net", None);
    centre.run("ip link set lo up; ip address add 10.0.0.1/32 dev lo; echo 1 > /proc/sys/net/ipv4/ip_forward");
    let cluster = Cluster::within(&centre, "--listen 10.0.0.1:7000");
    let token = cluster.invite("executor --reusable").text;
    let homes = [1, 2].map(|number| {
        let [router, desktop] = [(); 2].map(|()| Namespace::new(&scratch, "--net", Some(&centre)));
        centre.run(&format!(
            "ip link add to{number} type veth peer name out netns {}; ip address add 10.0.{number}.1/24 dev to{number}; ip link set to{number} up",
            router.holder.child.id()
        ));
        router.run(&format!(
            "ip address add 10.0.{number}.2/24 dev out; ip link set out up; ip route add default via 10.0.{number}.1
             ip link add home type veth peer name wire netns {}; ip address add 192.168.1.1/24 dev home; ip link set home up
             echo 1 > /proc/sys/net/ipv4/ip_forward; nft add table ip nat
             nft add chain ip nat leaving '{{ type nat hook postrouting priority 100; }}'; nft add rule ip nat leaving oifname out masquerade",
            desktop.holder.child.id()
        ));
        let move_to = |desktop: &Namespace, address: &str| {
            desktop.run(&format!("ip address flush dev wire; ip address add {address}/24 dev wire; ip link set wire up; ip route add default via 192.168.1.1"))
        };
        move_to(&desktop, "192.168.1.2");
        let home = tempfile::TempDir::new().unwrap();
        let mut executor = desktop.start(&format!(
            r#"exec "$0" executor --state {} --slots 1 --share . --join {token} --listen 0.0.0.0:7001 --advertise 10.0.{number}.2:7001"#,
            home.path().display()
        ));
        cluster.await_member(&mut executor);
        (executor, router, desktop, move_to, home)
    });
    let job = cluster.submit("-n 2 --checkpoint-every 200ms ./scenes ring", &[]);
    job.await_images(0, 1);
    let before = job.await_running().ranks;
    let goes_on = || {
        await_more_steps(&scratch, 0);
        job.await_images(0, 2);
        job.await_images(1, 2);
    };
    let [(_, router, ..), (_, other_router, desktop, move_to, _)] = &homes;
    job.await_route(false);
    goes_on();
    assert!(job.status().ranks.iter().all(|rank| rank.direct.is_empty()), "no port is forwarded");
    // One end that can be called is enough, whichever it is.
    other_router.run("nft add chain ip nat coming '{ type nat hook prerouting priority -100; }'; nft add rule ip nat coming iifname out tcp dport 7001 dnat to 192.168.1.2");
    job.await_route(true);
    router.run("ip address flush dev out; ip address add 10.0.1.9/24 dev out; ip route add default via 10.0.1.1");
    move_to(desktop, "192.168.1.7");
    goes_on();
    centre.run("nft add table inet wall; nft add chain inet wall input '{ type filter hook input priority 0; }'; nft add rule inet wall input meta l4proto udp drop");
    wait_until("each has a link to the dispatcher over TCP", || {
        centre.run("ss -Htn state established sport 7000 not dst 10.0.0.1").lines().count() == 2
    });
    goes_on();
    assert_eq!(pids(&job.status().ranks), pids(&before), "{:#?}", job.status().events);
    end_ring(&job);
}
