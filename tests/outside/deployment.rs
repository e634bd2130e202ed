//! What is in `deploy/`, each in the hands of its own tool, and with no network.

use std::os::unix::fs::PermissionsExt;

use crate::installed;
use crate::support::namespace::{CMDE, Namespace};
use crate::support::{Cluster, Scratch, source, wait_until};

#[test]
fn the_ansible_role_installs_sound_units_and_a_second_run_changes_nothing() {
    let scratch = Scratch::new();
    let cluster = Cluster::open(&scratch, "");
    let token = cluster.invite("executor").text;
    let variables = serde_json::json!({
        "ansible_python_interpreter": crate::python(),
        "ansible_remote_tmp": scratch.path("remote"),
        "cmde_root": scratch.path("root"),
        "cmde_binary": CMDE,
        "cmde_components": {
            "dispatcher": {"options": "--listen 192.0.2.1:7000"},
            "executor": {"options": "--slots 3 --label lab", "token": token},
        },
    });
    let play = serde_json::json!([{
        "hosts": "localhost",
        "gather_facts": false,
        "vars": variables,
        "roles": [source("deploy/ansible/cmde")],
    }]);
    scratch.write("play.yml", play.to_string());
    let host = Namespace::for_daemons(&scratch);
    let ansible = installed("venv/bin/ansible-playbook");
    let [first, second] = [(); 2]
        .map(|()| host.run(&format!("LC_ALL=C.UTF-8 HOME=$PWD {ansible} -vv --diff play.yml")));
    assert!(first.contains("changed=5") && !first.contains(&token), "{first}");
    assert!(second.contains("changed=0"), "{second}");
    let file = scratch.path("root/etc/cmde/executor.env");
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);

    let verify = "mount --bind root/usr/local/bin /usr/local/bin; cd root/etc/systemd/system
        SYSTEMD_UNIT_PATH=$PWD: systemd-analyze verify --man=no cmde@executor.service cmde-backup.service cmde-backup.timer 2>&1";
    assert_eq!(host.run(verify), "");
    // What the unit would start.
    let start = r#"set -a; . root/etc/cmde/executor.env
        eval exec root$(sed -n 's/^ExecStart=//p' root/etc/systemd/system/cmde@.service | sed 's/%i/executor/g; s/%S/./')"#;
    let mut executor = crate::support::Running::start(&mut scratch.command("sh", &["-ec", start]));
    let joined = cluster.await_member(&mut executor);
    assert_eq!((joined.slots, joined.labels), (Some(3), vec!["lab".into()]));
}

#[test]
fn the_opentofu_module_renders_what_cloud_init_accepts() {
    let scratch = Scratch::new();
    let host = Namespace::new(&scratch, "--net", None);
    let tofu = format!("HOME=$PWD {} -chdir=module", installed("opentofu/bin/tofu"));
    host.run(&format!(
        "cp -R {} module; {tofu} fmt -check; {tofu} init; {tofu} validate",
        source("deploy/opentofu")
    ));
    let apply = |token: &str| {
        let sum = "0".repeat(64);
        let options = r#"'options=--hours "Sat, Sun"'"#;
        host.start(&format!(
            "{tofu} apply -no-color -auto-approve -var token={token} -var archive_url=https://example.org/a.tar.gz -var archive_sha256={sum} -var {options}"
        ))
        .end()
    };
    apply("wrong").assert_failed(1, "That is no token");
    let token = Cluster::open(&scratch, "").invite("executor").text;
    assert!(!apply(&token).output().contains(&token));
    let rendered = host.run(&format!("{tofu} output -raw user_data | tee user-data"));
    assert!(
        rendered.contains(&token) && rendered.contains(r#"OPTIONS="--hours \"Sat, Sun\"""#),
        "{rendered}"
    );
    let (root, python) = (installed("cloud-init/usr"), crate::python());
    let validate = format!(
        "PYTHONPATH={root}/lib/python3/dist-packages {python} -m cloudinit.cmd.main schema --config-file user-data"
    );
    assert!(host.run(&validate).contains("Valid"));
    scratch.write("user-data", rendered.replace("permissions", "permission"));
    assert!(!host.succeeds(&validate));
}

#[test]
#[ignore = "it needs `tests/outside/run --all`"]
fn a_real_api_server_takes_the_kubernetes_manifests() {
    let scratch = Scratch::new();
    let host = Namespace::for_daemons(&scratch);
    let bin = installed("kubernetes/bin");
    scratch.write("tokens", "test,test,1,system:masters\n");
    host.run("openssl genrsa -out key 2048");
    let _etcd = host.start(&format!("exec {bin}/etcd"));
    let _server = host.start(&format!(
        "exec {bin}/kube-apiserver --etcd-servers=http://127.0.0.1:2379 --bind-address=127.0.0.1 --advertise-address=192.0.2.1 --cert-dir=certificates --token-auth-file=tokens --service-account-issuer=test --service-account-key-file=key --service-account-signing-key-file=key"
    ));
    let kubectl = format!(
        "HOME=$PWD {bin}/kubectl --server=https://127.0.0.1:6443 --insecure-skip-tls-verify --token=test"
    );
    wait_until("it answers", || host.succeeds(&format!("{kubectl} get service kubernetes")));
    let applied = host.run(&format!(
        "{kubectl} apply --validate=strict --warnings-as-errors -k {}",
        source("deploy/kubernetes")
    ));
    assert_eq!(applied.matches(" created").count(), 5, "{applied}");
}
