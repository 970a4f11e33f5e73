PREFIX ?= /usr/local
CARGO ?= cargo
CARGO_TARGET_DIR ?= target
CONTAINERS ?= 2000
SEQUENCES ?= 200

PROGRAMS := rungpu rungpu-hook rungpuctl
RELEASE := $(abspath $(CARGO_TARGET_DIR))/release
DEBUG := $(abspath $(CARGO_TARGET_DIR))/debug
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: build demo test test-gpu test-driver test-whole-driver test-engines test-kubelet test-slurm packages test-packages test-arm64 test-boot test-machine stress bench bench-driver bench-slurm fuzz lint install uninstall

build:
	$(CARGO) build --release --locked

# This is a debug build, because optimising would take most of the time.
demo:
	@scripts/setup demo
	$(CARGO) build --locked --bins --example simulate
	@if [ -n "$$(ls /proc/driver/nvidia/gpus 2>/dev/null)" ]; then \
		echo "Running on this machine's real GPUs."; \
		$(SUDO) env PATH="$(DEBUG):/usr/sbin:/sbin:$$PATH" sh -c \
			'scripts/demo && printf "\nhost# rungpuctl selftest\n" && rungpuctl selftest'; \
	else \
		echo "This machine has no NVIDIA GPU: running on a simulated host with four."; \
		"$(DEBUG)/examples/simulate" scripts/demo; \
	fi

# The tests call sudo themselves, so that nothing is built as root. Many of them wait for a daemon or
# a timer, so one more runs at once than there are processors.
test:
	@scripts/setup test
	@$(SUDO) true
	$(CARGO) test --locked -- --test-threads=$$(($$(nproc) + 1))

test-gpu: build
	$(SUDO) "$(RELEASE)/rungpuctl" selftest

test-driver:
	@scripts/setup driver
	@scripts/fetch-makers
	$(CARGO) test --locked --test e2e -- --ignored --show-output makers::

# MOCK_NVML is the directory of a built mock NVML, and AMD_CAPTURES that of AMD's captures; see
# docs/testing.md.
test-whole-driver:
	@scripts/setup test whole-driver
	@scripts/fetch-whole-driver
	MOCK_NVML="$(abspath $(MOCK_NVML))" AMD_CAPTURES="$(abspath $(AMD_CAPTURES))" \
		$(CARGO) test --locked --test e2e -- --ignored real_driver mock_nvml amd::captures

test-engines:
	@scripts/setup test engines
	@scripts/fetch-engines
	@scripts/fetch-frontends
	$(CARGO) test --locked --test e2e -- --ignored --show-output engines::today engines::owners \
		engines::frontends engines::podman_lab amd::engines apptainer with_compose todays_crun with_criu \
		guide_for_a_labs_user

test-kubelet:
	@scripts/setup test kubelet
	$(CARGO) test --locked --test e2e -- --ignored kubelet

test-slurm:
	@scripts/setup test engines
	@scripts/fetch-engines
	@scripts/fetch-schedulers
	$(CARGO) test --locked --test e2e -- --ignored schedulers:: guide_for_slurm

# ARCH=arm64 builds for that processor, into dist/arm64.
packages:
	@scripts/setup packages $(if $(filter arm64,$(ARCH)),cross)
	ARCH=$(ARCH) scripts/package

test-packages: packages
	@scripts/setup test lintian
	VERSION=999 DIST=$(CARGO_TARGET_DIR)/next-release scripts/package
	$(CARGO) test --locked --test e2e -- --ignored packages

# TESTS chooses other end-to-end tests, by parts of their names.
test-arm64:
	$(MAKE) packages ARCH=arm64
	@scripts/setup qemu
	@scripts/fetch-machine arm64
	scripts/test-arm64 $(TESTS)

test-boot: packages
	@scripts/setup test qemu
	@scripts/fetch-machine amd64
	$(CARGO) test --locked --test e2e -- --ignored --nocapture boot::

test-machine:
	@scripts/setup test qemu
	@scripts/fetch-machine testing
	$(CARGO) test --locked --test e2e -- --ignored --nocapture booted::

stress:
	@scripts/setup test
	RUNGPU_STRESS_CONTAINERS=$(CONTAINERS) $(CARGO) test --locked --release --test e2e -- --nocapture stress
	RUNGPU_MODEL_SEQUENCES=$(SEQUENCES) $(CARGO) test --locked --release --test e2e -- --nocapture model::

bench:
	@scripts/setup test
	$(CARGO) bench --profile dist --locked --bench start --bench allocator --bench fence --bench outside --bench owner

bench-driver:
	@scripts/setup driver
	@scripts/fetch-makers
	RUNGPU_BENCH_REAL_NVML=1 $(CARGO) bench --profile dist --locked --bench start --bench outside

bench-slurm:
	@scripts/setup test engines
	@scripts/fetch-schedulers
	$(CARGO) bench --profile dist --locked --bench job

fuzz:
	scripts/fuzz 600

lint:
	@scripts/setup lint
	$(CARGO) fmt --check
	$(CARGO) clippy --locked --all-targets -- -D warnings
	shellcheck .ci/run configs/slurm/epilog configs/slurm/task-prolog configs/tell-owner scripts/* tests/sim/sandbox tests/sim/qemu tests/sim/arm64-init packaging/deb/post* packaging/deb/prerm
	@# The emulated modules' structures need fields that only hold a place.
	cppcheck --suppress='unusedStructMember:tests/sim/c/emulated/*' \
		--quiet --error-exitcode=1 --enable=warning,style,portability \
		-DIDENTITY='"x"' -DVERSION='"1"' -DHAS_MEMORY_LIMITS=1 tests/sim/c

# Under sudo, cargo is usually not on the PATH: what `make` has built is installed as it is.
install: $(if $(shell command -v $(CARGO)),build)
	@[ -e "$(RELEASE)/rungpu" ] || { echo 'Run `make` first, without sudo.' >&2; exit 1; }
	install -Dm755 -t "$(DESTDIR)$(PREFIX)/bin" $(PROGRAMS:%="$(RELEASE)/%")
	install -Dm644 -t "$(DESTDIR)$(PREFIX)/share/rungpu" configs/*.* configs/tell-owner hooks/*
	install -Dm644 -t "$(DESTDIR)$(PREFIX)/share/rungpu/slurm" configs/slurm/*.conf
	install -m755 -t "$(DESTDIR)$(PREFIX)/share/rungpu/slurm" configs/slurm/epilog configs/slurm/task-prolog
	find "$(DESTDIR)$(PREFIX)/share/rungpu" -type f \
		-exec sed -i -E 's,/usr/local/(bin|share)/,$(PREFIX)/\1/,' {} +

uninstall:
	rm -f $(PROGRAMS:%="$(DESTDIR)$(PREFIX)/bin/%")
	rm -rf "$(DESTDIR)$(PREFIX)/share/rungpu"
