//! A real PgBouncer in front of a database, in transaction mode and otherwise with its defaults. Clients connect
//! without TLS.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
};

use super::{
    postgres::{Database, PASSWORD},
    programs::{ProcessGuard, free_port},
    wait_until,
};

/// A running PgBouncer.
pub struct PgBouncer {
    pub url: String,
    _guard: ProcessGuard,
    _folder: tempfile::TempDir,
}

impl PgBouncer {
    pub async fn start(database: &Database) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let port = free_port();
        fs::set_permissions(folder.path(), Permissions::from_mode(0o755)).unwrap();
        fs::write(folder.path().join("users"), format!("\"fleetup\" \"{PASSWORD}\"\n")).unwrap();
        let settings = format!(
            "[databases]\n* = host=127.0.0.1 port={}\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n\
             auth_type = scram-sha-256\nauth_file = users\nserver_tls_sslmode = require\npool_mode = transaction\n\
             default_pool_size = 3\nserver_round_robin = 1\n",
            database.port
        );
        fs::write(folder.path().join("pgbouncer.ini"), settings).unwrap();
        let guard = ProcessGuard::start(folder.path(), "pgbouncer", &["pgbouncer.ini".into()]);
        let log = async || fs::read_to_string(folder.path().join("pgbouncer.log")).unwrap();
        wait_until(log, |log| log.contains("process up")).await;
        let url = format!("postgres://fleetup:{PASSWORD}@127.0.0.1:{port}/{}?sslmode=disable", database.name);
        Self { url, _guard: guard, _folder: folder }
    }
}
