# A thin front for CMake. Pass it options with, for example, make CMAKE_FLAGS=-DRORQUAL_CUDA=OFF
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
MAKEFLAGS += --no-print-directory
# A Homebrew that was installed a moment ago is not on the PATH yet.
WITH_BREW = PATH="$$PATH:/opt/homebrew/bin"
CMAKE = $(WITH_BREW) cmake
DEMO_MODEL = build/demo.gguf

.PHONY: all demo test test-agents core metal-emulated clean
.NOTPARALLEL:

all:
	@tools/setup.sh check build
	@$(CMAKE) --preset default $(CMAKE_FLAGS)
	@$(CMAKE) --build build -j $(JOBS) --target rorqual synth_model

demo:
	@tools/setup.sh install build
	@$(MAKE) all
	@build/synth_model $(DEMO_MODEL) --shape tiny
	@echo
	@echo "This is a tiny model with random weights. It talks nonsense, but through the same code"
	@echo "as DeepSeek V4. For a real answer: build/rorqual -m MODEL.gguf \"Your question\""
	@echo
	build/rorqual -m $(DEMO_MODEL) --nothink --temp 0.7 --seed 1 -n 128 "Explain superconductivity simply."

test:
	@tools/setup.sh install test
	@$(CMAKE) --preset default -DRORQUAL_TESTS=ON $(CMAKE_FLAGS)
	@$(CMAKE) --build build -j $(JOBS)
	@$(WITH_BREW) ctest --test-dir build -j $(JOBS) --output-on-failure

# Downloads four coding agents from npm. MODEL=FILE takes another model than a tiny random one.
test-agents: all
	@$(CMAKE) --build build -j $(JOBS) --target rorqual-scripted
	@tests/clients/agents.sh $(MODEL)

core:
	@tools/setup.sh check core
	@$(CMAKE) --preset core $(CMAKE_FLAGS)
	@$(CMAKE) --build build-core -j $(JOBS)

# The Metal back end on x86-64 Linux, with its kernels in tools/metal-emulator. See docs/metal.md.
metal-emulated:
	@tools/setup.sh check build
	@$(CMAKE) -S . -B build/metal-emulated -DRORQUAL_METAL_EMULATED=ON -DRORQUAL_CUDA=OFF \
		--no-warn-unused-cli $(CMAKE_FLAGS)
	@$(CMAKE) --build build/metal-emulated -j $(JOBS) --target rorqual
	@ln -sf metal-emulated/rorqual build/rorqual-metal-emulated

clean:
	rm -rf build build-*
