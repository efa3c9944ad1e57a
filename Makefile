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
# The references are compiled as they are first imported, since tests use little of them.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo quick test references test-references lint generate bench vsix lint-editor test-editor clean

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
