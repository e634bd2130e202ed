//! Four executors that are far from the servers and from one another. It needs `/dev/net/tun`.

use crate::contest::{alternate, heading};
use crate::launch::{Bench, printed};
use crate::support::namespace::Network;
use crate::support::{Running, Scratch, wait_until};

const ROLES: [&str; 7] = [
    "executor",
    "executor",
    "executor",
    "executor",
    "channel-memory",
    "channel-memory",
    "checkpoint-server",
];
const DELAY_MS: u32 = 20;
/// Each is the place of a cluster among [`TRANSPORTS`], and a job's options.
const WAYS: [(usize, &str); 5] =
    [(0, ""), (1, "--route channel"), (1, ""), (2, ""), (2, "--recovery job")];
const TRANSPORTS: [&str; 3] = ["quic", "tls", "auto"];
const MIB: f64 = (1 << 20) as f64;

/// Puts a wire with a delay and a loss, each way, between an executor's host and the router.
fn impair(network: &Network, host: usize, loss_percent: u32) -> Running {
    let [link, near, far, bridge] =
        ["to", "near", "far", "bridge"].map(|name| format!("{name}{host}"));
    // A program that is left in the background ends with its namespace of processes.
    let wire = network.router.start(&format!(
        "echo 1 > /proc/sys/net/ipv4/conf/all/arp_ignore # or the bridge would answer for the router
         ip tuntap add {near} mode tap; ip tuntap add {far} mode tap; ip link add {bridge} type bridge
         ip address flush dev {link}; ip link set {link} master {bridge}; ip link set {near} master {bridge}
         ip address add 10.0.{host}.1/24 dev {far}; for one in {near} {far} {bridge}; do ip link set $one txqueuelen 10000 up; done
         exec unshare --pid --kill-child sh -ec 'vde_switch --daemon --hub --tap {near} --sock $PWD/hub{host}
         echo ready; sleep infinity | wirefilter -v $PWD/hub{host}:tap://{far} -d {DELAY_MS} -l {loss_percent}'"
    ));
    wait_until("the wire is there", || wire.stdout().contains("ready"));
    network.hosts[host - 1].run("ip neighbour flush all");
    wire
}

pub fn transports(bench: &Bench) {
    let program = bench.scratch.path("patterns");
    heading("Work | QUIC, relayed | TLS, relayed | TLS | `auto` | With `--recovery job`");
    for loss_percent in [0, 1] {
        let scratches = TRANSPORTS.map(|_| Scratch::new());
        let networks = [0, 1, 2].map(|place| {
            let options = format!("--transport {}", TRANSPORTS[place]);
            Network::start(&scratches[place], &options, &ROLES, "")
        });
        let hosts = networks.iter().flat_map(|network| (1..=4).map(move |host| (network, host)));
        let _wires =
            Vec::from_iter(hosts.map(|(network, host)| impair(network, host, loss_percent)));
        let milliseconds: fn(f64) -> f64 = |microseconds| {
            assert!(
                microseconds / 1e3 > 4.0 * f64::from(DELAY_MS),
                "a packet has gone round a wire"
            );
            microseconds / 1e3
        };
        for (work, words, figure) in [
            ("Allreduce, 8 B (ms)", "allreduce 8 3", milliseconds),
            ("Ping-pong, 1 MiB (MB/s)", "ping-pong 1048576 6", |microseconds| MIB / microseconds),
        ] {
            let figures = alternate(3, WAYS, |&(place, options)| {
                let words = format!("run -n 4 {options} {} {words}", program.display());
                figure(printed(networks[place].cluster.command(&words, &[])))
            });
            let cells = figures.map(|figures| figures.to_string()).join(" | ");
            println!("| {work}, {loss_percent}% loss | {cells} |");
        }
    }
}
