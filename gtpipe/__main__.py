from gtpipe.cli import main

main()
