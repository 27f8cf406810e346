//! A TCP connection to a server on this machine, which a test can pull.

use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinSet,
};

use super::Task;

pub struct TcpProxy {
    pub port: u16,
    partitioned: watch::Sender<bool>,
    _server: Task,
}

impl TcpProxy {
    pub async fn start(upstream: u16) -> Self {
        let (listener, pulled) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), watch::Sender::new(false));
        let (port, state) = (listener.local_addr().unwrap().port(), pulled.subscribe());
        let server = Task::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((mut near, _)) = listener.accept().await {
                let mut state = state.clone();
                connections.spawn(async move {
                    let mut far = TcpStream::connect(("127.0.0.1", upstream)).await.unwrap();
                    near.set_nodelay(true).and(far.set_nodelay(true)).unwrap();
                    tokio::select! {
                        biased;
                        _ = state.wait_for(|pulled| *pulled) => {}
                        _ = copy_bidirectional(&mut near, &mut far) => return,
                    }
                    state.wait_for(|pulled| !*pulled).await.ok();
                });
            }
        });
        Self { port, partitioned: pulled, _server: server }
    }

    /// While it is pulled nothing gets through, and neither end is told. What was open is closed when it is back.
    pub fn set_partitioned(&self, pulled: bool) {
        self.partitioned.send_replace(pulled);
    }
}
