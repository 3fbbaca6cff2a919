# Downloads a library into the build folder, without root: from the system's package mirror if there
# is apt, and otherwise from the library's own site.

# For each library: a pattern for the Debian packages, the release archive, and its SHA-256.
set(qdelta_source_eigen "^libeigen3-dev$"
  https://gitlab.com/libeigen/eigen/-/archive/5.0.1/eigen-5.0.1.tar.gz
  e9c326dc8c05cd1e044c71f30f1b2e34a6161a3b6ecf445d56b53ff1669e3dec)
set(qdelta_source_xsimd "^libxsimd-dev$"
  https://github.com/xtensor-stack/xsimd/archive/14.2.0.tar.gz
  21e841ab684b05331e81e7f782431753a029ef7b7d9d6d3ddab837e7782a40ee)
set(qdelta_source_json "^nlohmann-json3-dev$"
  https://github.com/nlohmann/json/archive/v3.12.0.tar.gz
  4b92eb0c06d10683f7447ce9406cb97cd4b453be18d7279320f7b2f025c10187)
set(qdelta_source_cli11 "^libcli11-dev$"
  https://github.com/CLIUtils/CLI11/archive/v2.7.2.tar.gz
  46eef3101da70852ec7af026e09d485ccee81813331c8c6052d39344443b83da)
set(qdelta_source_dlpack "^libdlpack-dev$"
  https://github.com/dmlc/dlpack/archive/refs/tags/v1.3.tar.gz
  f3d567f885f6c142183afc91a58873b31d0e0b36faa2e45c232b98c74596404f)
set(qdelta_source_Catch2 "^(catch2|libcatch2-dev)$"
  https://github.com/catchorg/Catch2/archive/v3.16.0.tar.gz
  0957cae5821b17ce07f0833aaa52b5137643a8382203221f363a8303c109af34)
set(qdelta_source_benchmark "^libbenchmark(-dev|[0-9].*)$"
  https://github.com/google/benchmark/archive/v1.9.5.tar.gz
  9631341c82bac4a288bef951f8b26b41f69021794184ece969f8473977eaa340)

# Runs apt with package lists of our own, because a fresh machine has none and only root may write
# the system's. The lists are signed, and they hold each package's hash.
function(qdelta_apt folder)
  set(home ${PROJECT_BINARY_DIR}/_deps/apt)
  file(MAKE_DIRECTORY ${home}/lists/partial ${home}/cache/archives/partial ${folder})
  # The system's settings hold, but not their hooks, which would touch the system's own files.
  file(WRITE ${home}/apt.conf "#clear APT::Update::Pre-Invoke;\n#clear APT::Update::Post-Invoke;\n"
    "#clear APT::Update::Post-Invoke-Success;\nAcquire::http::Timeout \"20\";\n")
  execute_process(
    COMMAND ${QDELTA_APT} -q -c ${home}/apt.conf -o Dir::State::lists=${home}/lists
      -o Dir::Cache=${home}/cache ${ARGN}
    WORKING_DIRECTORY ${folder} OUTPUT_VARIABLE output ERROR_VARIABLE output)
  file(APPEND ${PROJECT_BINARY_DIR}/_deps/fetch.log "${output}")
endfunction()

function(qdelta_unpack_packages pattern folder)
  find_program(QDELTA_APT apt-get)
  mark_as_advanced(QDELTA_APT)
  if(NOT QDELTA_APT)
    return()
  endif()
  get_property(updated GLOBAL PROPERTY qdelta_apt_updated)
  if(NOT updated)
    qdelta_apt(${folder} update)
    set_property(GLOBAL PROPERTY qdelta_apt_updated ON)
  endif()
  qdelta_apt(${folder} download ${pattern})
  file(GLOB packages ${folder}/*.deb)
  foreach(package IN LISTS packages)
    execute_process(COMMAND dpkg-deb -x ${package} ${folder} COMMAND_ERROR_IS_FATAL ANY)
    file(REMOVE ${package})
  endforeach()
endfunction()

function(qdelta_unpack_archive url hash folder)
  set(archive ${folder}/archive.tar.gz)
  file(DOWNLOAD ${url} ${archive} STATUS status TLS_VERIFY ON TIMEOUT 300 INACTIVITY_TIMEOUT 20)
  file(APPEND ${PROJECT_BINARY_DIR}/_deps/fetch.log "${url}: ${status}\n")
  if(status MATCHES "^0;")
    file(SHA256 ${archive} found)
    if(NOT found STREQUAL hash)
      message(FATAL_ERROR "qdelta: ${url} has the SHA-256 ${found}, not ${hash}")
    endif()
    file(ARCHIVE_EXTRACT INPUT ${archive} DESTINATION ${folder}/unpacked)
    file(GLOB top ${folder}/unpacked/*)
    file(RENAME ${top} ${folder}/source)
  endif()
  file(REMOVE_RECURSE ${archive} ${folder}/unpacked)
endfunction()

# Leaves the library in FOLDER/usr, as packaged, or in FOLDER/source. FOLDER appears only when whole.
function(qdelta_fetch name folder)
  if(EXISTS ${folder} OR NOT QDELTA_FETCH)
    return()
  endif()
  message(STATUS "qdelta: ${name} is not installed, so fetching it into ${folder}")
  list(POP_FRONT qdelta_source_${name} pattern url hash)
  set(draft ${folder}.part)
  file(REMOVE_RECURSE ${draft})
  qdelta_unpack_packages(${pattern} ${draft})
  if(NOT EXISTS ${draft}/usr)
    qdelta_unpack_archive(${url} ${hash} ${draft})
  endif()
  if(EXISTS ${draft}/usr OR EXISTS ${draft}/source)
    file(RENAME ${draft} ${folder})
  endif()
endfunction()
