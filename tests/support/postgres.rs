//! A real PostgreSQL that accepts only TLS. Tests share the server, with a database for each test.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{PermissionsExt, chown},
    path::PathBuf,
    process::Command,
    time::Duration,
};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use sqlx::{AssertSqlSafe, Connection, PgConnection};
use tokio::sync::OnceCell;

use super::programs::{ProcessGuard, find, free_port};

pub const PASSWORD: &str = "database-secret";
const NOBODY: u32 = 65534;

struct Server {
    port: u16,
    folder: PathBuf,
    _guards: [ProcessGuard; 2],
}

/// One test's database on the shared server.
pub struct Database {
    pub port: u16,
    pub name: String,
    authority: PathBuf,
}

impl Server {
    async fn start() -> Self {
        let folder = tempfile::Builder::new().prefix("fleetup-postgres-").tempdir().unwrap().keep();
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(rcgen::DnType::CommonName, "authority");
        let authority = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let key = KeyPair::generate().unwrap();
        let certificate = CertificateParams::new(["127.0.0.1".into()]).unwrap().signed_by(&key, &authority).unwrap();
        let owner = rustix::process::geteuid().is_root().then_some(NOBODY);
        chown(&folder, owner, owner).unwrap();
        for (name, text) in [
            ("ca.crt", authority.pem()),
            ("server.crt", certificate.pem()),
            ("server.key", key.serialize_pem()),
            ("password", PASSWORD.into()),
            ("hba.conf", "hostssl all all 127.0.0.1/32 scram-sha-256".into()),
        ] {
            fs::write(folder.join(name), text).unwrap();
            fs::set_permissions(folder.join(name), Permissions::from_mode(0o600)).unwrap();
            chown(folder.join(name), owner, owner).unwrap();
        }
        let init = "--pgdata data --username fleetup --pwfile password --encoding UTF8 --no-locale --no-sync";
        let initdb = Command::new(find("initdb")).args(init.split(' ')).current_dir(&folder).output().unwrap();
        assert!(initdb.status.success(), "initdb: {}", String::from_utf8_lossy(&initdb.stderr));
        let port = free_port();
        let args = format!(
            "-D data -p {port} -h 127.0.0.1 --unix_socket_directories= --max_connections=300 --hba_file=hba.conf
             --ssl=on --ssl_cert_file=../server.crt --ssl_key_file=../server.key"
        );
        let args: Vec<_> = args.split_whitespace().map(String::from).collect();
        let guards =
            [ProcessGuard::remove_later(&folder), ProcessGuard::ending_with("QUIT", &folder, "postgres", &args)];
        let server = Self { port, folder, _guards: guards };
        for _ in 0..1000 {
            if PgConnection::connect(&server.database("postgres".into()).url()).await.is_ok() {
                return server;
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        panic!("PostgreSQL did not start: {}", fs::read_to_string(server.folder.join("postgres.log")).unwrap());
    }

    fn database(&self, name: String) -> Database {
        Database { port: self.port, name, authority: self.folder.join("ca.crt") }
    }
}

impl Database {
    pub async fn create() -> Self {
        static SERVER: OnceCell<Server> = OnceCell::const_new();
        let server = SERVER.get_or_init(Server::start).await;
        let name = format!("fleet_{:08x}", fastrand::u32(..));
        server.database("postgres".into()).execute(&format!("CREATE DATABASE {name}")).await;
        server.database(name)
    }

    pub fn url(&self) -> String {
        self.url_through(self.port)
    }

    pub fn url_through(&self, port: u16) -> String {
        let name = &self.name;
        let authority = self.authority.display();
        format!("postgres://fleetup:{PASSWORD}@127.0.0.1:{port}/{name}?sslmode=verify-full&sslrootcert={authority}")
    }

    pub async fn execute(&self, sql: &str) {
        let mut connection = PgConnection::connect(&self.url()).await.unwrap();
        sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut connection).await.unwrap();
    }
}
