# Everything that `make demo` and `make test` need, without root.
name: tp-plan
channels:
  - conda-forge
  - nodefaults
dependencies:
  - cxx-compiler
  - cmake>=3.22
  - make
  - ninja
  - benchmark
  - cli11
  - doctest
  - eigen
  - fmt
  - libboost-devel
  - libcurl
  - mimalloc
  - nlohmann_json
  - openblas=*=*pthreads*
  - openmpi
  - rapidjson
  - zlib
