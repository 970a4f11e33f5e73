//! Just enough of a CRI client to make the calls that a kubelet makes. curl speaks the HTTP/2.

use std::fs;

use super::engines::IMAGE;
use super::shell::{command, run, wait_until, write};

/// A protobuf message. The numbers in this file are those of CRI's `api.proto`.
#[derive(Clone, Default)]
pub struct Message(Vec<u8>);

impl Message {
    pub fn text(self, field: usize, text: &str) -> Self {
        self.part(field, &Self(text.into()))
    }

    pub fn part(mut self, field: usize, part: &Self) -> Self {
        self = self.varint(field << 3 | 2).varint(part.0.len());
        self.0.extend(&part.0);
        self
    }

    fn number(self, field: usize, number: usize) -> Self {
        self.varint(field << 3).varint(number)
    }

    fn varint(mut self, number: usize) -> Self {
        self.0.push(u8::try_from(number & 0x7f).unwrap() | if number > 0x7f { 0x80 } else { 0 });
        if number > 0x7f { self.varint(number >> 7) } else { self }
    }

    fn pair(self, field: usize, first: &str, second: &str) -> Self {
        self.part(field, &new().text(1, first).text(2, second))
    }

    // These add to a ContainerConfig.

    pub fn env(self, name: &str, value: &str) -> Self {
        self.pair(6, name, value)
    }

    pub fn mount(self, inside: &str, on_host: &str) -> Self {
        self.pair(7, inside, on_host)
    }

    pub fn device(self, path: &str) -> Self {
        self.part(8, &new().text(1, path).text(2, path).text(3, "rw"))
    }

    pub fn annotation(self, key: &str, value: &str) -> Self {
        self.pair(10, key, value)
    }

    pub fn cdi_device(self, name: &str) -> Self {
        self.part(17, &new().text(1, name))
    }
}

pub fn new() -> Message {
    Message::default()
}

pub struct Pod {
    id: String,
    config: Message,
    logs: String,
}

impl Pod {
    /// On the host's network, in the namespace `lab`.
    pub fn start(name: &str, handler: &str) -> Self {
        let logs = format!("/run/sim/pod-{name}");
        let linux = new().part(2, &new().part(1, &new().number(1, 2)));
        let config = new()
            .part(1, &new().text(1, name).text(2, name).text(3, "lab"))
            .text(3, &logs)
            .part(8, &linux);
        let id =
            call("RuntimeService/RunPodSandbox", &new().part(1, &config).text(2, handler)).unwrap();
        Self { id, config, logs }
    }

    /// Starts a container that stays, and returns the first line that `script` prints.
    pub fn run(&self, name: &str, script: &str, config: Message) -> Result<String, String> {
        let script = format!("echo $({script}); exec sleep 600");
        let config =
            config.part(1, &new().text(1, name)).part(2, &new().text(1, IMAGE)).text(11, name);
        let config = config.text(3, "sh").text(3, "-c").text(3, &script);
        let config = config.part(15, &new().part(2, &new().part(3, &new().number(1, 2))));
        let id = call(
            "RuntimeService/CreateContainer",
            &new().text(1, &self.id).part(2, &config).part(3, &self.config),
        )?;
        call("RuntimeService/StartContainer", &new().text(1, &id))?;
        Ok(first_line(&format!("{}/{name}", self.logs)))
    }
}

/// Waits for a container's first line of output in a log of CRI's format.
pub fn first_line(log: &str) -> String {
    let line = || {
        Some(
            fs::read_to_string(log)
                .ok()?
                .lines()
                .find_map(|l| l.split_once(" stdout F "))?
                .1
                .to_owned(),
        )
    };
    wait_until("the container has printed a line", || line().is_some());
    line().unwrap()
}

pub fn has_image() -> bool {
    call("ImageService/ListImages", &new()).is_ok_and(|images| images.contains(IMAGE))
}

/// The first field of the answer, which for these calls is an id, or else the error.
fn call(method: &str, request: &Message) -> Result<String, String> {
    write(
        "/run/sim/request",
        [&[0], &u32::try_from(request.0.len()).unwrap().to_be_bytes()[..], &request.0].concat(),
    );
    write("/run/sim/answer", "");
    let curl = "curl -sS --noproxy * --http2-prior-knowledge --unix-socket \
                /run/containerd/containerd.sock -D - -H content-type:application/grpc \
                --data-binary @/run/sim/request -o /run/sim/answer";
    let headers = run(&mut command(&format!("{curl} http://localhost/runtime.v1.{method}"))).stdout;
    let answer = fs::read("/run/sim/answer").unwrap();
    match headers.contains("grpc-status: 0") {
        true => Ok(String::from_utf8_lossy(answer.get(7..).unwrap_or_default()).into_owned()),
        false => Err(headers),
    }
}
