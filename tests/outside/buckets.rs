//! Images in a real S3 server, SeaweedFS.

use crate::installed;
use crate::support::namespace::Namespace;
use crate::support::ring::{SCENES, await_more_steps, is_ring_output, starts};
use crate::support::{Cluster, Running, Scratch, send_signal, wait_until};
use nix::sys::signal::Signal;

const IDENTITY: &str = r#"{"identities": [{"name": "test", "actions": ["Admin", "Read", "Write", "List"], "credentials": [{"accessKey": "test", "secretKey": "test"}]}]}"#;
const CURL: &str = "curl --silent --fail --noproxy '*' --aws-sigv4 aws:amz:us-east-1:s3 --user test:test -H 'x-amz-content-sha256: UNSIGNED-PAYLOAD'";
const BUCKET: &str = "http://127.0.0.1:8333/images";

fn start_s3(host: &Namespace) -> Running {
    let options = "-ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.volumeSizeLimitMB=256 -volume.max=32 -s3 -s3.config=identity -s3.port.iceberg=0";
    let weed = installed("seaweedfs/bin/weed");
    host.start(&format!("mkdir -p weed; exec {weed} server -dir=weed {options}"))
}

fn start_server(host: &Namespace, secret: &str, prefix: &str) -> Running {
    let variables = format!(
        "AWS_ACCESS_KEY_ID=test AWS_SECRET_ACCESS_KEY={secret} AWS_ENDPOINT=http://127.0.0.1:8333 AWS_ALLOW_HTTP=true"
    );
    host.start(&format!(
        r#"exec env -i TMPDIR="$TMPDIR" {variables} "$0" checkpoint-server --temporary --cluster cluster --store s3://images/{prefix}"#
    ))
}

#[test]
fn images_outlive_their_server_and_an_s3_that_is_killed_in_an_upload() {
    let scratch = Scratch::with_program(SCENES);
    scratch.write("identity", IDENTITY);
    let host = Namespace::new(&scratch, "--net", None);
    host.run("ip link set lo up");
    let s3 = start_s3(&host);
    wait_until("there is a bucket", || host.succeeds(&format!("{CURL} -X PUT {BUCKET}")));
    let cluster = Cluster::within(&host, "--executors 2 --checkpoint-servers 0");
    start_server(&host, "wrong", "first").end().assert_failed(125, "cannot use the store");
    let server = start_server(&host, "test", "first");
    let job = cluster.submit("-n 2 --checkpoint-every 300ms ./scenes ring", &[]);
    job.await_images(0, 2);

    send_signal(s3.child.id(), Signal::SIGSTOP);
    let is_unread =
        "ss -Htn state established sport 8333 | awk '$1 > 4096 { found = 1 } END { exit !found }'";
    wait_until("an upload is under way", || host.succeeds(is_unread));
    drop(s3);
    await_more_steps(&scratch, 0);
    let _s3 = start_s3(&host);
    job.await_images(0, 2);
    assert!(job.kill_rank(0).image.is_some());

    cluster.run("suspend 1").output();
    drop(server);
    let server = start_server(&host, "test", "first");
    cluster.run("resume 1").output();
    await_more_steps(&scratch, 0);
    scratch.go();
    assert_eq!(job.wait().status, Some(0));
    assert!(is_ring_output(&job.logs().stdout));
    assert_eq!(starts(&scratch), 1);
    let keys =
        || host.run(&format!("{CURL} '{BUCKET}?list-type=2'")).matches("<Key>first/").count();
    wait_until("all is freed but the owner's mark", || keys() == 1);

    std::fs::remove_file(scratch.path("go")).unwrap();
    let _rival = start_server(&host, "test", "first");
    cluster.submit("-n 2 --checkpoint-every 300ms ./scenes ring", &[]);
    server.end().assert_failed(2, "has taken its --store over");
}
