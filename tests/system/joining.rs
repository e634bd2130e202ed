//! Tokens, and callers that have none.

use std::io::{Read, Write};
use std::net::{TcpStream, UdpSocket};

use cmde_protocol::Role;
use cmde_protocol::access::Standing;
use cmde_transport::Credentials;

use crate::support::ring::{SCENES, await_more_steps, end_ring};
use crate::support::{Cluster, Running, Scratch, wait_until};

#[test]
fn a_token_is_all_that_each_role_needs_and_no_log_or_state_has_it() {
    let scratch = Scratch::with_program("examples/pi.c");
    let cluster = Cluster::open(&scratch, "--channel-memories 0 --checkpoint-servers 0");
    let tokens = ["executor --reusable", "channel-memory", "checkpoint-server", "client"]
        .map(|words| cluster.invite(words).text);
    scratch.write("mailed", format!("\u{feff}{}\r\n{}\r\n", &tokens[1][..40], &tokens[1][40..]));
    let by_variable = cluster.machine();
    let mut command = by_variable.command("executor --slots 1");
    command.env("CMDE_TOKEN", &tokens[0]);
    let joined = [
        by_variable.start_with(command),
        cluster.machine().start(&format!("executor --slots 1 --join {}", tokens[0])),
        cluster.machine().start("channel-memory --join-file mailed"),
        cluster.machine().start(&format!("checkpoint-server --join {}", tokens[2])),
    ];
    let user = cluster.machine();
    user.run(&format!("login {}", tokens[3])).output();
    let printed = user.run("submit --follow --scratch /tmp -n 2 ./pi").output();
    assert_eq!(printed, scratch.run("run -n 2 ./pi").output());
    let environment = user.run("submit --follow --scratch /tmp -n 2 env").output();

    let mut kept = Vec::from_iter(scratch.contents("cluster").into_values());
    kept.extend(joined.iter().map(|one| one.process.stderr().into()));
    kept.extend([environment, cluster.run("members").output()].map(Vec::from));
    for token in &tokens {
        let secret = cmde_transport::Token::parse(token).unwrap().secret;
        for needle in [token.as_bytes(), &secret] {
            assert!(kept.iter().all(|bytes| memchr::memmem::find(bytes, needle).is_none()));
        }
    }

    let [first, ..] = joined;
    drop(first.process);
    let again = first.machine.start("executor --cluster cluster").status;
    assert!(again.key == first.status.key && again.shared.is_some(), "{again:?}");
}

#[test]
fn a_token_that_is_of_no_use_says_why_and_is_not_repeated() {
    let (scratch, elsewhere) = (Scratch::new(), Scratch::new());
    let cluster = Cluster::open(&scratch, "");
    let [used, expired, revoked, sound] = ["", "--expires 1ms", "--reusable", ""]
        .map(|options| cluster.invite(&format!("executor {options}")));
    let _first = cluster.machine().start(&format!("executor --join {}", used.text));
    cluster.run(&format!("revoke {}", revoked.id)).output();
    wait_until("it has expired", || cluster.members()[1].state == Standing::Expired);
    let parse = |text: &str| cmde_transport::Token::parse(text).unwrap();
    let mut unknown = parse(&sound.text);
    unknown.secret[0] ^= 1;
    let mut foreign = parse(&Cluster::open(&elsewhere, "").invite("executor").text);
    foreign.dispatcher = unknown.dispatcher.clone();
    for (text, words) in [
        (used.text, "has been used"),
        (expired.text, "has expired"),
        (revoked.text, "has been revoked"),
        (unknown.text(), "no such token"),
        (foreign.text(), "another cluster answers"),
        (sound.text[..60].into(), "cut short"),
        (cluster.invite("client").text, "cmde invite executor"),
        ("hunter2".into(), "that is no token"),
    ] {
        let ended = cluster.machine().run(&format!("executor --join {text}"));
        ended.assert_failed(2, words);
        assert!(!ended.stderr.contains(&text));
    }
    for misplaced in ["executor", "status", "executor --join-file", "executor --slots"] {
        let ended = scratch.run(&format!("{misplaced} {}", sound.text));
        assert!(ended.status == Some(2) && !ended.stderr.contains(&sound.text), "{ended:?}");
    }
    Cluster::start(&Scratch::new(), "").run("invite executor").assert_failed(2, "--listen");
}

#[test]
fn a_revoked_member_is_put_out_for_good_and_its_rank_goes_on_elsewhere() {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::open(&scratch, "");
    let executors = [(); 3].map(|()| cluster.join("executor --slots 1 --share ."));
    let job = cluster.submit("-n 2 --checkpoint-every 100ms ./scenes ring", &[]);
    job.await_images(0, 1);
    let before = job.await_running().ranks.remove(0);
    let (mut victim, _others): (Vec<_>, Vec<_>) =
        executors.into_iter().partition(|one| Some(&one.status.id) == before.executor.as_ref());
    let victim = victim.remove(0);
    cluster.run(&format!("revoke {}", victim.status.id)).output();
    assert!(job.await_recovery(&before).image.is_some());
    victim.process.end().assert_failed(2, "has been revoked");
    victim.machine.run("executor").assert_failed(2, "has been revoked");

    cluster.run("local stop cluster").output();
    cluster.run("local start cluster").output();
    victim.machine.run("executor").assert_failed(2, "has been revoked");
}

#[test]
fn slow_and_flooding_strangers_hold_up_no_job_and_no_member() {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::open(&scratch, "--executors 2");
    let job = cluster.submit("-n 2 --checkpoint-every 100ms ./scenes ring", &[]);
    let (before, token) = (job.await_running(), cluster.invite("executor"));
    let credentials = Credentials::load(&scratch.path("cluster"), Role::Client).unwrap();
    let address = credentials.dispatcher.ip.unwrap();

    let slow = Vec::from_iter((0..100).map(|_| TcpStream::connect(address).unwrap()));
    slow.iter().for_each(|mut link| link.write_all(&[0x16]).unwrap());
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    for round in 0..2_000 {
        socket.send_to(&[0xc0 | round as u8; 1_200], address).unwrap();
        if round % 10 == 0 {
            // It may be closed before all is written.
            let _ = TcpStream::connect(address).unwrap().write_all(&[round as u8; 4_096]);
        }
    }
    let _newcomer = cluster.machine().start(&format!("executor --join {}", token.text));
    await_more_steps(&scratch, 0);
    for mut link in slow {
        link.set_read_timeout(Some(std::time::Duration::from_secs(120))).unwrap();
        link.read_to_end(&mut Vec::new()).expect("it is turned out in the end");
    }
    assert_eq!(job.rank(0).pid, before.ranks[0].pid);
    end_ring(&job);
}

#[test]
fn completions_and_manual_pages_have_the_options() {
    let scratch = Scratch::new();
    scratch.write("completions", scratch.run("completions bash").output());
    let script = r#". ./completions; COMP_WORDS=(cmde executor --only); COMP_CWORD=2; _cmde cmde --only executor; echo "${COMPREPLY[@]}""#;
    let completed = Running::start(&mut scratch.command("bash", &["-c", script])).end();
    assert_eq!(completed.output(), "--only-when-idle\n");
    assert!(scratch.run("man").output().contains("cmde\\-invite(1)"));
    scratch.run("man --to pages").output();
    assert!(scratch.read("pages/cmde-invite.1").contains("reusable"));
}

#[test]
fn each_command_s_help_begins_with_its_summary() {
    let scratch = Scratch::new();
    let help = scratch.run("--help").output();
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let commands = Vec::from_iter(listed.map_while(|line| line.trim().split_once(' ')));
    assert!(commands.len() > 30, "{help}");
    for (name, summary) in commands.into_iter().filter(|(name, _)| *name != "help") {
        let own = scratch.run(&format!("help {name}")).output();
        assert_eq!(own.lines().next(), Some(summary.trim()));
    }
}
