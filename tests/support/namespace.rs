//! Hosts and small disks, in namespaces of the test's own. They need no root, only user namespaces.

use super::{Cluster, Running, Scratch, wait_until};

pub const CMDE: &str = env!("CARGO_BIN_EXE_cmde");

/// A namespace, for as long as the process that holds it lives.
pub struct Namespace<'a> {
    pub scratch: &'a Scratch,
    pub holder: Running,
    /// The words that run a program inside.
    pub entry: Vec<String>,
}

impl<'a> Namespace<'a> {
    /// `kind` is `--net`, `--mount` or several such options. Within `parent`, it shares that one's
    /// user namespace.
    pub fn new(scratch: &'a Scratch, kind: &str, parent: Option<&Namespace>) -> Self {
        let mut words = parent.map_or(Vec::new(), |parent| parent.entry.clone());
        words.extend(["unshare"].into_iter().chain(kind.split(' ')).map(String::from));
        words.extend(parent.is_none().then(|| "--map-root-user".into()));
        Self::held_by(scratch, words, &format!("--user {kind} --preserve-credentials"))
    }

    /// For daemons that need real root. They have loopback alone, and all end with it.
    pub fn for_daemons(scratch: &'a Scratch) -> Self {
        let words = "unshare --net --pid --mount-proc --kill-child".split(' ');
        let this = Self::held_by(
            scratch,
            words.map(String::from).collect(),
            "--net --mount --pid=/proc/@/ns/pid_for_children",
        );
        // Names are looked up only where there is a second address.
        this.run("ip link set lo up; ip address add 127.0.0.2/8 dev lo");
        this
    }

    /// `kinds` are options of `nsenter`, with @ for the holder's id.
    fn held_by(scratch: &'a Scratch, mut words: Vec<String>, kinds: &str) -> Self {
        // As a first process it must reap orphans, and otherwise leave no child behind.
        let script = "echo made; [ $$ = 1 ] && sleep 3600 || exec sleep 3600";
        words.extend(["sh", "-c", script].map(String::from));
        let mut holder = Running::start(scratch.command(&words[0], &[]).args(&words[1..]));
        wait_until("there is a namespace", || {
            assert!(holder.child.try_wait().unwrap().is_none(), "{}", holder.stderr());
            holder.stdout() == "made\n"
        });
        let entry =
            format!("nsenter --target @ {kinds} --wd").replace('@', &holder.child.id().to_string());
        Self { scratch, holder, entry: entry.split(' ').map(String::from).collect() }
    }

    pub fn start(&self, script: &str) -> Running {
        let script = format!("PATH=$PATH:/usr/sbin:/sbin; {script}");
        let mut command = self.scratch.command(&self.entry[0], &[]);
        Running::start(command.args(&self.entry[1..]).args(["sh", "-ec", &script, CMDE]))
    }

    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        self.start(script).end().output()
    }

    pub fn succeeds(&self, script: &str) -> bool {
        self.start(script).end().status == Some(0)
    }
}

/// A cluster with a host for each component, and the dispatcher on the router between them.
pub struct Network<'a> {
    /// The dispatcher's comes first, so each other is one place after its host.
    pub parts: Vec<Running>,
    /// Each has one interface, called `wire`.
    pub hosts: Vec<Namespace<'a>>,
    pub router: Namespace<'a>,
    pub cluster: Cluster<'a>,
}

impl<'a> Network<'a> {
    /// `options` are the dispatcher's. The script `prepare` runs at both ends of each host's link,
    /// with the interface in `$link`, before anything joins.
    pub fn start(scratch: &'a Scratch, options: &str, roles: &[&str], prepare: &str) -> Self {
        let router = Namespace::new(scratch, "--net", None);
        router.run("ip link set lo up; ip address add 10.0.0.1/32 dev lo; echo 1 > /proc/sys/net/ipv4/ip_forward");
        let dispatcher =
            format!(r#"exec "$0" dispatcher --state cluster --listen 10.0.0.1:7000 {options}"#);
        let (mut parts, mut hosts) = (vec![router.start(&dispatcher)], Vec::new());
        for (number, &role) in (1..).zip(roles) {
            let host = Namespace::new(scratch, "--net", Some(&router));
            router.run(&format!(
                "link=to{number}; ip link add name $link type veth peer name wire netns {}; ip address add 10.0.{number}.1/24 dev $link; ip link set $link up; {prepare}",
                host.holder.child.id()
            ));
            host.run(&format!(
                "link=wire; ip link set lo up; ip address add 10.0.{number}.2/24 dev wire; ip link set wire up; ip route add default via 10.0.{number}.1; {prepare}"
            ));
            let option = if role == "executor" {
                "--slots 1".into()
            } else {
                format!("--listen 10.0.{number}.2:7000")
            };
            parts.push(host.start(&format!(
                r#"exec "$0" {role} --state host-{number} --cluster cluster {option}"#
            )));
            hosts.push(host);
        }
        let cluster = Cluster::reached_through(scratch, router.entry.clone());
        wait_until("all have joined", || {
            cluster.run("status").status == Some(0) && cluster.up().len() == parts.len()
        });
        Self { parts, hosts, router, cluster }
    }
}
