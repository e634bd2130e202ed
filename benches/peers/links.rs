//! Ranks on executors of their own, whose messages cross links.

use crate::contest::{alternate, heading, peers_heading, peers_row};
use crate::launch::{Bench, MPICH_ON_TCP, printed};
use crate::support::namespace::Network;
use crate::support::{Cluster, Scratch, wait_until};

const MIB: u32 = 1 << 20;

/// Each component has a host, with a link of 1 Gbit/s each way to a router.
pub fn gigabit(bench: &Bench) {
    let scratch = Scratch::new();
    let roles = ["executor", "executor", "channel-memory", "channel-memory", "checkpoint-server"];
    let limit = "tc qdisc add dev $link root tbf rate 1gbit burst 256kb latency 20ms";
    let Network { hosts, router, cluster, .. } = &Network::start(&scratch, "", &roles, limit);
    // MPICH passes over an interface that Linux has yet to call running.
    wait_until("the links run", || {
        hosts.iter().all(|host| host.run("ip link show wire").contains("state UP"))
    });
    let program = bench.scratch.path("patterns");
    let words =
        [program.to_str().unwrap(), "ping-pong", &(8 * MIB).to_string(), "4"].map(String::from);
    let entrants = [
        None,
        Some(""),
        Some("--channel-copies 1"),
        Some("--recovery job"),
        Some("--route channel"),
    ];
    let [mpich, own @ ..] = alternate(5, entrants, |options| {
        let mut command;
        if let Some(options) = options {
            command = cluster.command(&format!("run -n 2 {options}"), &[]);
            command.args(&words);
        } else {
            command = scratch.command(&router.entry[0], &[]);
            command.args(&router.entry[1..]).args(["mpiexec.mpich", "-localhost", "127.0.0.1"]);
            command.envs(MPICH_ON_TCP).env("UCX_NET_DEVICES", "wire");
            for (host, joint) in hosts.iter().zip([&[][..], &[":"]]) {
                let target = host.holder.child.id().to_string();
                command.args(joint).args(["-n", "1", "nsenter", "--net", "--target", &target]);
                // MPICH looks for the interface in /sys, which shows its mounter's network.
                let script = r#"mount -t sysfs none /sys && exec "$@""#;
                command.args(["unshare", "--mount", "sh", "-c", script, "sh"]).args(&words);
            }
        }
        f64::from(8 * MIB) / printed(command)
    });
    peers_heading();
    for (options, own) in entrants.into_iter().flatten().zip(own) {
        peers_row(&format!("8 MiB ping-pong at 1 Gbit/s (MB/s) {options}"), &own, &mpich, None);
    }
}

/// The links to the channel memories, on loopback, where the processor is the limit.
pub fn transports(bench: &Bench) {
    const KINDS: [&str; 5] = ["unix", "tcp", "tls", "quic", "auto"];
    let scratches = KINDS.map(|_| Scratch::new());
    let clusters: [_; 5] = std::array::from_fn(|place| {
        Cluster::start(&scratches[place], &format!("--executors 2 --transport {}", KINDS[place]))
    });
    let program = bench.scratch.path("patterns");
    let ping_pong = |cluster: &Cluster, bytes: u32, seconds| {
        let words = [program.to_str().unwrap(), "ping-pong", &bytes.to_string(), seconds];
        printed(cluster.command("run -n 2 --route channel", &words))
    };
    let small = alternate(7, clusters.each_ref(), |cluster| ping_pong(cluster, 8, "0.7"));
    let large =
        alternate(5, clusters.each_ref(), |cluster| f64::from(MIB) / ping_pong(cluster, MIB, "3"));
    heading("Transport | 8 B (µs) | 1 MiB (MB/s) | Bandwidth over QUIC's");
    for (place, kind) in KINDS.iter().enumerate() {
        println!(
            "| `{kind}` | {} | {} | {} |",
            small[place],
            large[place],
            large[place].over(&large[3])
        );
    }
}
