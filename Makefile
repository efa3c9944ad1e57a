PYTHON ?= python3
# The release that the tests are run against. Users may have any that pyproject.toml allows.
TORCH ?= torch==2.13.0
BIN := .venv/bin
VSCODE := editors/vscode
# For the editor's tests: the executable under test, and the conda prefix that holds code-server.
GRAFTD ?= $(abspath $(BIN))/graftd
CODE_SERVER ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/graftd-editor-tests/code-server
# The heavy libraries and the servers that judge graftd.
REFERENCES := .venv/references
MERGEKIT := .venv/mergekit
PROGRAMS ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/graftd-tests/programs
packages = $$($(1)/bin/python -c "import site; print(site.getsitepackages()[0])")
overlay = $(BIN)/python -m venv --without-pip $(1) && \
	echo "import site; site.addsitedir('$(call packages,.venv)')" > "$(call packages,$(1))/base.pth"
WITH_REFERENCES = GRAFTD_MERGEKIT="$(abspath $(MERGEKIT))/bin/python" \
	PATH="$$PATH:$(PROGRAMS)/bin" PYTHONPATH="$(abspath tests):$(call packages,$(REFERENCES))"
# The two ends of what pyproject.toml allows.
VERSIONS := .venv/versions
VERSIONS_EXTRAS := cluster gguf models onnx orbax remote
# These reach each library that graftd calls, and the formats that change with Python or torch.
VERSIONS_TESTS := test_floors.py core protocol release/test_journals.py encodings/test_schemes.py \
	$(patsubst %,formats/test_%.py,gguf hdf5 numpy pickle write) formats/torch/test_script.py \
	$(patsubst %,clients/test_%.py,api live_values shell) clients/compat/test_inspectors.py \
	commands/inspect/test_stats.py graph/test_onnx.py storage/remote/test_stores.py \
	compute/test_model_runs.py::test_compare_on_a_recording \
	compute/cluster/test_cluster.py::test_damage_is_found_on_a_worker
floor = $(shell sed -n 's/.*"$(1)>=\([0-9.]*\)".*/\1/p' pyproject.toml)
# The references are compiled as they are first imported, since tests use little of them.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo quick test references test-references lint generate bench vsix lint-editor test-editor clean
.PHONY: test-versions test-lowest test-newest

setup: .venv/.ready

# .venv/.runs has what graftd needs to run, and .venv/.ready also what its tests need.
.venv/.ready: EXTRAS := [dev]
.venv/.runs .venv/.ready: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "$(TORCH)" --editable ".$(EXTRAS)"
	$(BIN)/python -m compileall -q protocol daemon clients
	touch .venv/.runs $@

demo: .venv/.runs
	$(BIN)/graftd demo

quick: setup
	$(BIN)/pytest --quick --quiet $(ARGS)

test: setup
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 -m "not reference" $(ARGS)

# These libraries change what transformers imports, so they get an environment over the usual one.
# Two come without their dependencies, of which torchvision has only a CUDA build.
$(REFERENCES)/.ready: .venv/.ready tests/references.txt
	$(call overlay,$(REFERENCES))
	DS_BUILD_OPS=0 $(REFERENCES)/bin/python -m pip install --quiet --no-compile --no-build-isolation \
		"$(TORCH)" --requirement tests/references.txt
	$(REFERENCES)/bin/python -m pip install --quiet --no-compile --no-deps auto-gptq==0.7.1 timm==1.0.32
	touch $@

# mergekit pins older versions of several libraries.
$(MERGEKIT)/.ready: .venv/.ready
	$(call overlay,$(MERGEKIT))
	$(MERGEKIT)/bin/python -m pip install --quiet --no-compile "$(TORCH)" mergekit==0.1.5
	touch $@

$(PROGRAMS)/.ready:
	micromamba create --yes --quiet --prefix "$(PROGRAMS)" --override-channels --channel conda-forge \
		minio-server "llama.cpp=*=cpu*"
	touch $@

references: $(REFERENCES)/.ready $(MERGEKIT)/.ready $(PROGRAMS)/.ready

test-references: references
	$(WITH_REFERENCES) $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile -m reference $(ARGS)

$(VERSIONS)/lowest/.ready: CONDA = python=3.11 "pytorch=$(call floor,torch)=cpu_generic*"
$(VERSIONS)/lowest/.ready: RESOLUTION := lowest-direct
$(VERSIONS)/newest/.ready: CONDA := python=3.13 "python_abi=*=*_cp313" "pytorch=*=cpu*"
$(VERSIONS)/newest/.ready: RESOLUTION := highest
$(VERSIONS)/%/.ready: UV = $(@D)/bin/uv pip --quiet $(1) --python $(@D)/bin/python \
	--excludes $(@D)/excluded.txt --only-binary :all: --no-binary graftd

# torch comes from conda-forge, which has small builds without CUDA. The tests' own tools stay
# out of the first resolution, so that they cannot lift a version in it.
$(VERSIONS)/%/.ready: pyproject.toml
	rm -rf $(@D)
	micromamba create --yes --quiet --prefix "$(abspath $(@D))" --override-channels --channel conda-forge \
		$(CONDA) uv
	echo torch > $(@D)/excluded.txt
	$(call UV,compile) --resolution $(RESOLUTION) --output-file $(@D)/versions.txt pyproject.toml \
		$(addprefix --extra ,$(VERSIONS_EXTRAS))
	$(call UV,install) --requirements $(@D)/versions.txt --editable . pexpect pyte pytest
	touch $@

# The tests that download a public model are left to `make test`.
test-lowest: export GRAFTD_LOWEST_EXTRAS := $(VERSIONS_EXTRAS)
test-lowest test-newest: test-%: $(VERSIONS)/%/.ready
	$(VERSIONS)/$*/bin/python -m pytest --quiet -p no:cacheprovider -m "not reference" \
		$(or $(ARGS),-k "not minilm and not resnet" $(addprefix tests/,$(VERSIONS_TESTS)))

test-versions: $(VERSIONS)/lowest/.ready $(VERSIONS)/newest/.ready
	$(MAKE) --jobs 2 --output-sync --keep-going test-lowest test-newest

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

generate: setup
	$(BIN)/python protocol/generate.py

bench: references
	$(WITH_REFERENCES) $(BIN)/python -m benchmarks $(ARGS)

$(VSCODE)/node_modules/.ready: $(VSCODE)/package-lock.json
	cd $(VSCODE) && npm ci --ignore-scripts
	touch $@

vsix: $(VSCODE)/node_modules/.ready
	cd $(VSCODE) && npm run --silent vsix

lint-editor: $(VSCODE)/node_modules/.ready
	cd $(VSCODE) && npm run --silent lint

test-editor: setup vsix
	$(VSCODE)/test/support/provision.sh "$(CODE_SERVER)"
	cd $(VSCODE) && GRAFTD="$(GRAFTD)" CODE_SERVER="$(CODE_SERVER)" npm --silent test

clean:
	rm -rf $(addprefix $(VSCODE)/,node_modules out screenshots graftd.vsix LICENSE src/protocol/bindings.ts)
	rm -rf .venv .mypy_cache .ruff_cache .pytest_cache .import_linter_cache build dist
