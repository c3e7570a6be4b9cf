# Tests of the pure Nix logic. `nix flake check` evaluates this, and a failure names its case.
let
  inherit (import ../../nix/util.nix) extend filesUnder hasPrefix hasSuffix;
  inherit (import ../../nix/spelling.nix) meant;
  kiln = import ../../nix { source = { revision = null; dirty = true; }; };
  serveArgs = import ../../nix/serve-args.nix;
  imports = (import ../../nix/imports.nix ../../src).closure;
  layersOf = names: map (layer: layer.name) (import ../../nix/layer-plan.nix (map (name: { inherit name; }) names));
  fails = value: !(builtins.tryEval (builtins.deepSeq value value)).success;
  over = overlays: kiln.mkArm { name = "mine"; overlays = [ kiln.overlays.control ] ++ overlays; };
  shipped = target: (kiln.forTarget target).arm "default";
  compiled = arm: paths [ arm.gpu.marlin arm.gpu.flashinfer.sampling ];
  paths = map (each: each.drvPath);

  cases = {
    flagKinds = {
      expr = serveArgs { a = true; b = false; c = null; d = 4; e = "x y"; f = { g = [ 1 ]; }; h = [ "i" 2 ]; };
      expected = [ "--a" "--no-b" "--d" "4" "--e" "x y" "--f" ''{"g":[1]}'' "--h" "i" "2" ];
    };
    aFileIsNoFlagsValue = { expr = fails (serveArgs { chat-template = ./default.nix; }); expected = true; };
    overlaysSeeTheFinalScope = {
      expr = (extend (final: { a = 1; b = final.a + 1; }) [ (final: prev: { a = prev.a * 10; }) ]).b;
      expected = 11;
    };
    importsAreFollowed = {
      expr = imports [ "kiln.build.builders.tree_layer" ];
      expected = map (name: "kiln/${name}.py")
        ([ "__init__" "build/__init__" ]
          ++ map (name: "build/builders/${name}") [ "__init__" "bytecode" "layer" "places" "tree_layer" ] ++ [ "errors" ]);
    };
    noImageBuilderImportsTheLedger = {
      expr = builtins.filter (file: builtins.match "kiln/(build/setup|cli|deploy|gate|release)/.*" file != null)
        (imports [ "kiln.build.builders.image" "kiln.build.builders.system" "kiln.build.builders.wheel_layer" "kiln.build.builders.patch_layer" ]);
      expected = [ ];
    };
    theImageHoldsNoHostCode = {
      expr = builtins.filter (file: builtins.match "kiln/(build/(builders|nvcc|pins|setup)|cli|deploy|gate|release)/.*" file != null)
        kiln.arms.default.runtime.files;
      expected = [ ];
    };
    aFeatureBringsWhatItRequires = {
      expr = map baseNameOf (kiln.mkArm { name = "one"; overlays = [ (final: prev: { features = [ "fused-decode" ]; }) ]; }).kernels;
      expected = [ "fused" "gemm" "moe" ];
    };
    tuningSwitchesAFeatureOnAndControlHoldsIt = {
      expr = map (arm: [ (arm.serve.env.KILN_FAST_LOAD or null) (builtins.elem "fast-load" arm.features) ])
        (with kiln.arms; [ stock control default ]);
      expected = [ [ null false ] [ null true ] [ "1" true ] ];
    };
    anUnknownFeatureFails = {
      expr = fails (over [ (final: prev: { features = prev.features ++ [ "fast-lod" ]; }) ]).image.drvPath;
      expected = true;
    };
    cudaIsApartFromVllm = {
      expr = layersOf [ "vllm" "six" "nvidia-cusparselt-cu13" "nvidia-cusparse" "nvidia-cudnn-frontend" ];
      expected = [ "cuda-math" "cusparselt" "kernel-libraries" "python-packages" "vllm" ];
    };
    armsShareTheirBase = {
      expr = paths kiln.arms.default.baseLayers;
      expected = paths kiln.arms.stock.baseLayers;
    };
    armsCombineInEitherOrder = {
      expr = (kiln.arm "marlin-atomic+attention-fp8").profile;
      expected = (kiln.arm "attention-fp8+marlin-atomic").profile;
    };
    slips = {
      expr = map (word: meant word [ "patches" "kernels" "log" ]) [ "patchs" "kernles" "logs" "flags" ];
      expected = [ "patches" "kernels" "log" null ];
    };
    anAttributeThatNothingReadsFails = {
      expr = fails (over [ (final: prev: { patchs = [ ]; }) ]).image.drvPath;
      expected = true;
    };
    anAttributeThatALaterOverlayReadsIsFine = {
      expr = (over [ (final: prev: { patch = prev.patches; }) (final: prev: { patches = prev.patch; }) ]).image.drvPath;
      expected = (over [ ]).image.drvPath;
    };
    hopperTargetsShareTheirCompiledCode = {
      expr = compiled (shipped "generic-hopper");
      expected = compiled kiln.arms.default;
    };
    theCompilerFollowsTheTarget = {
      expr = builtins.filter (hasPrefix "-gencode") (builtins.fromJSON
        (builtins.unsafeDiscardStringContext (shipped "glm-5.2-4xb200").gpu.report.spec)).flags.nvcc-flashinfer;
      expected = [ "-gencode=arch=compute_100a,code=sm_100a" ];
    };
    marlinIsOnlyForHopper = {
      expr = fails ((kiln.forTarget (kiln.targets."glm-5.2-4xb200" // { marlinTypes = [ "bfloat16_u4" ]; })).arm "stock").image.drvPath;
      expected = true;
    };
    tuningKeepsAnEarlierOverlaysKeys = {
      expr = (over [
        (final: prev: { serve = prev.serve // { args.compilation-config.mode = 3; }; })
        kiln.overlays.default
      ]).serve.args.compilation-config.mode;
      expected = 3;
    };
    anUnknownArmFails = { expr = fails (kiln.arm "contorl").arm; expected = true; };
    stockDoesNotCombine = { expr = fails (kiln.arm "stock+control").arm; expected = true; };
  };

  passes = name:
    let
      inherit (cases.${name}) expr expected;
    in
    expr == expected || throw "tests/nix: ${name} gave ${builtins.toJSON expr}, not ${builtins.toJSON expected}";
in
builtins.all passes (builtins.attrNames cases)
