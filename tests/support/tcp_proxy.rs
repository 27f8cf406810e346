//! A TCP proxy to a server on this machine, with which a test can imitate a network partition.

use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinSet,
};

use super::Task;

/// Forwards connections from `port` to an upstream port on loopback.
pub struct TcpProxy {
    pub port: u16,
    partitioned: watch::Sender<bool>,
    _server: Task,
}

impl TcpProxy {
    pub async fn start(upstream: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let partitioned = watch::Sender::new(false);
        let port = listener.local_addr().unwrap().port();
        let state = partitioned.subscribe();
        let server = Task::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((mut client, _)) = listener.accept().await {
                let mut state = state.clone();
                connections.spawn(async move {
                    let mut server_socket = TcpStream::connect(("127.0.0.1", upstream)).await.unwrap();
                    client.set_nodelay(true).unwrap();
                    server_socket.set_nodelay(true).unwrap();
                    tokio::select! {
                        biased;
                        _ = state.wait_for(|partitioned| *partitioned) => {}
                        _ = copy_bidirectional(&mut client, &mut server_socket) => return,
                    }
                    state.wait_for(|partitioned| !*partitioned).await.ok();
                });
            }
        });
        Self { port, partitioned, _server: server }
    }

    /// During a partition no data gets through, and neither end is told. When the partition ends, the connections that
    /// were open are closed.
    pub fn set_partitioned(&self, partitioned: bool) {
        self.partitioned.send_replace(partitioned);
    }
}
